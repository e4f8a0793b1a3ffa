"""`jaxlm launch slurm`, under real Slurm: two nodes on loopback, each with two files that pass for GPUs."""

import contextlib
import getpass
import ipaddress
import os
import socket
import subprocess

import pytest

from jaxlm.config.fields import override
from tests.launch.launching import AWKWARD, SECRET, free_port, launches, own_optimizer, program, wait_for  # noqa: F401
from tests.support import config_file, read_jsonl

pytestmark = pytest.mark.services

SETTINGS = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
MailProg=/bin/true
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=8 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A function that runs one of Slurm's commands."""
    address = socket.gethostbyname(socket.gethostname())  # where NoInAddrAny makes the daemons listen
    if not ipaddress.ip_address(address).is_loopback:
        pytest.fail(f"Slurm would listen on {address}; map {socket.gethostname()} to a loopback address in /etc/hosts")
    folder = tmp_path_factory.mktemp("slurm")
    facts = {"host": socket.gethostname().partition(".")[0], "address": address, "user": getpass.getuser()}
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, ports=[free_port() for _ in range(3)], **facts))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
    for name, content in {"gpu0": b"", "gpu1": b"", "munge.key": os.urandom(64)}.items():
        (folder / name).write_bytes(content)

    def ask(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def serve(name, *arguments):
        output = services.enter_context((folder / f"{name}.log").open("ab"))
        daemon = services.enter_context(subprocess.Popen([program(name), *arguments], stdout=output, stderr=output))
        services.callback(daemon.terminate)

    with contextlib.ExitStack() as services:
        services.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        serve("slurmctld", "-D")
        for node in ("n1", "n2"):
            serve("slurmd", "-D", "-N", node)
        wait_for(lambda: ask("sinfo", "--noheader", "--format=%D %t") == "2 idle", 120)
        yield ask


class Job:
    def __init__(self, slurm, output, folder):
        self.id, self._slurm, self._folder = output.split()[-1], slurm, folder

    def __getitem__(self, fact):
        return self._slurm("scontrol", "show", "job", self.id).partition(f" {fact}=")[2].split()[0]

    def output(self):
        path = self._folder / f"logs/slurm-{self.id}.log"
        return path.read_text() if path.exists() else ""

    def end(self):
        wait_for(lambda: self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self["JobState"]


@pytest.fixture
def submit(launches, slurm):  # noqa: F811
    def job(options, *training, **how):
        output = launches.run("slurm", *options.split(), "--", *training, "--out_dir", "100% run", **how)
        jobs.append(Job(slurm, output, launches.folder / "100% run"))
        return jobs[-1]

    jobs, launches.submit = [], job
    yield launches
    for each in jobs:
        print(each.output())
        slurm("scancel", each.id)
        each.end()


def test_a_job_trains_is_signalled_requeues_and_finishes(submit, slurm, config):
    # However fast the machine, the job cannot finish before its requeue, and does so three steps after it.
    endless = override(config, {"resume": "never", "allow_changes": True, "train.steps": 10**6})
    path = config_file(endless, submit.folder / "config.py")
    with path.open("a") as file:
        file.write(
            "import glob, os\nfrom jaxlm.config.fields import override\n"
            "if saved := [int(os.path.basename(path)) for path in glob.glob('*run/checkpoints/[0-9]*')]:\n"
            "    config = override(config, {'train.steps': min(saved) + 3})\n"
        )
    name, helper = own_optimizer(submit.folder)
    job = submit.submit("--nodes 2 --gpus_per_node 1", "--config", path, "--optim.name", name, really_train=True)
    helper.unlink()
    wait_for(lambda: "step 2/" in job.output() or job["JobState"] == "FAILED")
    slurm("scancel", "--batch", "--signal=USR1", job.id)
    assert (job.end(), job["Restarts"]) == ("COMPLETED", "1")

    run = submit.folder / "100% run"
    (resumed,) = (event["step"] for event in read_jsonl(run / "events.jsonl") if event["event"] == "resumed")
    assert resumed >= 2
    assert [row["step"] for row in read_jsonl(run / "metrics.jsonl") if "loss" in row] == [*range(1, resumed + 4)]
    assert job.output().count("in 2 processes") == 2
    submit.assert_secret_is_kept()


@pytest.mark.exhaustive
def test_the_time_limit_requeues_and_scancel_does_not(submit, slurm):
    training = ["--config", "tiny", "--eval.prompt", AWKWARD]
    job = submit.submit("--nodes 2 --gpus-per-node 2 --time 60 --save_seconds 600 --sbatch comment=a'b", *training)
    workers = submit.started(4)
    assert (job["NumTasks"], job["Comment"]) == ("4", "a'b")
    names = ("SLURMD_NODENAME", "LOCAL_RANK", "SLURM_GPUS_ON_NODE", "HF_TOKEN")
    assert [tuple(worker["environment"][name] for name in names) for worker in workers] == [
        (node, gpu, "2", SECRET) for node in ("n1", "n2") for gpu in "01"
    ]
    assert all(worker["arguments"] == [*training, "--out_dir", "100% run"] for worker in workers)
    submit.assert_secret_is_kept()

    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=9")
    wait_for(lambda: job["Restarts"] == "1")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert len(submit.notes("saved")) == 4
    submit.started(8)
    slurm("scancel", job.id)
    assert (job.end(), job["Restarts"]) == ("CANCELLED", "1")
    assert len(submit.notes("saved")) == 8


def test_a_lasting_fault_fails_the_job_and_a_bad_request_is_refused(submit):
    submit.tell_to_exit(3)
    job = submit.submit("--gpus_per_node 0", "--config", "tiny")
    assert (job.end(), job["ExitCode"], job["Restarts"]) == ("FAILED", "3:0", "0")
    assert "worker 0 (n1:0) exited with code 3: last words of 0" in job.output()
    assert "nvalid partition" in submit.run("slurm", "--sbatch", "partition=none", "--", "--config", "tiny", code=2)
