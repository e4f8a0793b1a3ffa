"""`jaxlm launch hosts`, over a real sshd on loopback."""

import shlex
import signal
import subprocess

import psutil
import pytest

from tests.launch.launching import (
    AWKWARD,
    SECRET,
    free_port,
    is_alive,
    is_listening,
    launches,  # noqa: F401
    own_optimizer,
    program,
    wait_for,
)
from tests.support import config_file, read_jsonl

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """A client's command, for which node1 and node2 are the server, and `down` is a closed port."""
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for key in ("host", "user"):
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        f"StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n"
        f"SetEnv HOME={folder} NO_GCE_CHECK=true TPU_SKIP_MDS_QUERY=1\n"
    )
    (folder / "client").write_text(
        f"Host down\nPort {free_port()}\nHost *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known\nStrictHostKeyChecking accept-new\nLogLevel ERROR\n"
    )
    with subprocess.Popen([program("sshd"), "-D", "-e", "-f", folder / "server"]) as server:
        try:
            wait_for(lambda: is_listening(port), 30)
            yield shlex.join(["ssh", "-F", str(folder / "client")])
        finally:
            server.terminate()


@pytest.fixture
def hosts(launches, ssh):  # noqa: F811
    def start(hostfile, *options, training=("--config", "tiny"), **how):
        (launches.folder / "hostfile").write_text(hostfile)
        options = ["--hostfile", "hostfile", "--ssh", ssh, "--env", "STAND_IN", *options]
        return launches.start("hosts", *options, "--", *training, "--out_dir", "run", **how)

    launches.hosts = start
    return launches


def test_two_workers_train(hosts, config):
    training = ["--config", config_file(config, hosts.folder / "config.py")]
    name, helper = own_optimizer(hosts.folder)
    launch = hosts.hosts("node1 slots=1\nnode2 slots=1", training=[*training, "--optim.name", name], really_train=True)
    wait_for(lambda: "my_helper" in launch.output() or launch.poll() is not None)
    helper.unlink()
    output = hosts.finish(launch)
    assert "in 2 processes" in output
    rows = [row for row in read_jsonl(hosts.folder / "run/metrics.jsonl") if "loss" in row]
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1]["loss"] < rows[0]["loss"]
    hosts.assert_secret_is_kept()


def test_arguments_variables_and_ctrl_c_reach_the_chosen_slots(hosts):
    training = ["--config", "tiny", "--eval.prompt", AWKWARD]
    launch = hosts.hosts(
        "node1 slots=4\nnode2 slots=1\ndown slots=8", "--include", "node1:0,2@node2", training=training
    )
    workers = hosts.started(3)
    assert [worker["environment"]["LOCAL_RANK"] for worker in workers] == ["0", "2", "0"]
    for worker in workers:
        assert worker["arguments"] == [*training, "--out_dir", "run"]
        assert worker["folder"] == str(hosts.folder)
        assert worker["environment"]["HF_TOKEN"] == SECRET
        assert worker["environment"]["JAXLM_ACCELERATOR"] == "GPU"
        assert "SSH_CONNECTION" in worker["environment"]
    hosts.assert_secret_is_kept()

    launch.send_signal(signal.SIGINT)
    hosts.finish(launch, 75)
    assert len(hosts.notes("saved")) == 3
    assert (hosts.folder / "run/logs/rank-2.log").read_text() == "worker 2 is training\n"
    events = read_jsonl(hosts.folder / "run/events.jsonl")
    assert [event["pid"] for event in events] == [worker["pid"] for worker in workers]


def test_a_cut_connection_is_retried_and_out_of_memory_is_not(hosts):
    launch = hosts.hosts("node1 slots=1\nnode2 slots=1")
    first = hosts.started(2)
    next(child for child in psutil.Process(launch.pid).children() if "node2" in child.cmdline()).kill()
    hosts.started(4)
    wait_for(lambda: not any(is_alive(worker["pid"]) for worker in first))
    hosts.tell_to_exit(4, rank=1)
    output = hosts.finish(launch, 4)
    assert "worker 1 (node2:0) exited with code 1: the connection to its host was lost; restarting" in output
    assert "error: worker 1 (node2:0)" in output
    assert len(hosts.notes("started")) == 4
    assert (hosts.folder / "run/logs/rank-1.log").read_text().endswith("last words of 1")


def test_workers_do_not_outlive_a_killed_launcher(hosts):
    launch = hosts.hosts("node1 slots=2")
    workers = hosts.started(2)
    launch.kill()
    assert wait_for(lambda: not any(is_alive(worker["pid"]) for worker in workers), 60)


def test_a_host_that_cannot_run_it_is_named_before_any_starts(hosts):
    output = hosts.finish(hosts.hosts("node1 slots=1\ndown slots=1"), 2)
    assert "cannot run jaxlm on down: ssh: connect to host" in output
    assert "node1" not in output
    assert "/no/python" in hosts.finish(hosts.hosts("node1 slots=1", "--python", "/no/python"), 2)
    assert not hosts.notes("started")
    assert not (hosts.folder / "run").exists()
