"""`jaxlm launch slurm`: submits a batch script, which runs the supervisor with one job step for each worker."""

import hashlib
import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxlm.config.sections import default_cache_dir
from jaxlm.config.user_code import UserCode
from jaxlm.errors import InputError, Interrupted, JaxlmError, in_a_line
from jaxlm.launch.slots import AGENT_MODULE, Slot
from jaxlm.launch.supervisor import Job, RestartPolicy, Supervisor, logs_folder
from jaxlm.launch.workers import Address
from jaxlm.recovery.channel import handling

log = logging.getLogger(__name__)

_TIME_LIMIT_SIGNAL = signal.SIGUSR1
# Slurm lists a step's own VNI and then the job's, and libfabric takes the first.
_USE_JOB_VNI = ("sh", "-c", '[ -z "$SLINGSHOT_VNIS" ] || SLINGSHOT_VNIS=${SLINGSHOT_VNIS#*,}; exec "$@"', "sh")


@dataclass(frozen=True)
class Allocation:
    """What the job asks Slurm for."""

    nodes: int
    gpus_per_node: int
    cpus_per_task: int
    minutes: int
    save_seconds: int  # how long before the time limit the job is told to save
    options: Sequence[str]  # more options of sbatch, without their dashes

    def __post_init__(self) -> None:
        if 60 * self.minutes <= self.save_seconds + 60:  # Slurm may signal a minute early
            raise InputError(
                f"--time ({self.minutes} min) leaves no time to train before --save_seconds ({self.save_seconds})"
            )


def submit(job: Job, allocation: Allocation, policy: RestartPolicy) -> str:
    """Returns the job's id. Its script, its record and its output are kept beside the workers' logs."""
    logs = logs_folder(job.config)
    record = logs / f"job-{_digest(job.config.out_dir, job.user_code.to_json())}.json"
    _write_record(record, job)
    (logs / "job.sbatch").write_text(batch_script(job, allocation, policy, record))
    output = f"--output={str(logs).replace('%', '%%')}/slurm-%j.log"
    job_id = _slurm("sbatch", "--parsable", output, str(logs / "job.sbatch"), failure=InputError).partition(";")[0]
    log.info(f"Submitted; its output goes to {logs}/slurm-{job_id}.log")
    return job_id


def batch_script(job: Job, allocation: Allocation, policy: RestartPolicy, record: Path | None = None) -> str:
    options = [
        f"job-name=jaxlm-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(job.config.out_dir).name)}",
        f"nodes={allocation.nodes}",
        f"ntasks-per-node={allocation.gpus_per_node or 1}",
        *([f"gpus-per-node={allocation.gpus_per_node}"] if allocation.gpus_per_node else []),
        f"cpus-per-task={allocation.cpus_per_task}",
        f"time={allocation.minutes}",
        f"signal=B:{_TIME_LIMIT_SIGNAL.name.removeprefix('SIG')}@{allocation.save_seconds}",
        *("requeue", "open-mode=append", "export=ALL"),
        *allocation.options,
    ]
    command = [sys.executable, "-m", "jaxlm", "launch", "slurm", "--here", *([f"--record={record}"] if record else [])]
    command += [f"--restarts={policy.restarts}", f"--shrink_after={policy.shrink_after}", "--", *job.arguments]
    directives = [f"#SBATCH --{shlex.quote(option)}" for option in options]
    return "\n".join(["#!/bin/sh", *directives, f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}", ""])


def find_record(path: Path | None, arguments: Sequence[str]) -> tuple[str, UserCode] | None:
    """In a job: its `out_dir` and code, as `submit` recorded them at `path`, or else the job before its requeue.

    Neither may change while the job is queued, and a config file may name `out_dir` by the clock.
    """
    if not {"SLURM_JOB_ID", "SLURMD_NODENAME"} <= set(os.environ):
        raise InputError("--here works only in a batch script")
    if path is None:
        if not _is_requeued():
            return None
        if not (path := _own_record_path(arguments)).exists():
            log.warning(f"this job was requeued and {path} is missing, so it reads your config and modules again")
            return None
    try:
        saved = json.loads(path.read_bytes())
        return saved["out_dir"], UserCode.from_json(saved["user_code"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"cannot read {path}, which holds the code that this job was launched with ({in_a_line(error)}); "
            "submit the job again"
        ) from None


def record_for_requeue(job: Job) -> None:
    """In a job that `submit` did not start, such as the user's own batch script."""
    try:
        _write_record(_own_record_path(job.arguments), job)
    except OSError as error:
        log.warning(f"cannot record this job, so after a requeue it will read your config and modules again: {error}")


def supervise_job(job: Job, policy: RestartPolicy) -> None:
    """Trains in this process's allocation. Near the time limit, saves and requeues the job."""
    if job.config.resume == "never" and _is_requeued():
        job = replace(job, arguments=[*job.arguments, "--resume=auto"])
    is_time_limit = False

    def stop(number: int) -> None:
        nonlocal is_time_limit
        if number == signal.SIGTERM:  # the supervisor has not installed its handler yet
            raise Interrupted("the job was told to stop before it began to train")
        is_time_limit = True
        signal.raise_signal(signal.SIGTERM)

    with handling([_TIME_LIMIT_SIGNAL, signal.SIGTERM], stop):
        try:
            Supervisor(job, _slots(), policy, _address()).run()
        except Interrupted:
            if not is_time_limit:
                raise
            log.info("The time limit is near; requeueing")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm answers a requeue with SIGTERM
            _slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])


def _is_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def _own_record_path(arguments: Sequence[str]) -> Path:
    """Clusters may share a home folder, and one batch script may launch several runs."""
    key = _digest(os.environ.get("SLURM_CLUSTER_NAME", ""), os.getcwd(), *arguments)
    return default_cache_dir() / "slurm" / f"job-{os.environ['SLURM_JOB_ID']}-{key}.json"


def _write_record(path: Path, job: Job) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)  # the run folder may be open to people who cannot read the source
    path.write_text(json.dumps({"out_dir": job.config.out_dir, "user_code": job.user_code.to_json()}))


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]


def _slots() -> list[Slot]:
    """The steps overlap, and each sees all of its node's GPUs. NCCL needs that to use NVLink."""
    tasks = int(os.environ.get("SLURM_NTASKS_PER_NODE", 1))
    cpus = tasks * int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    srun = ["srun", "--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    srun += ["--cpu-bind=none", "--mpi=none", "--export=ALL"]
    nodes = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    network = _slingshot_arguments(len(nodes))
    return [
        Slot(
            f"{node}:{task}",
            {"LOCAL_RANK": str(task)} if tasks > 1 else {},
            [*srun, f"--nodelist={node}", *network, sys.executable, "-m", AGENT_MODULE],
        )
        for node in nodes
        for task in range(tasks)
    ]


def _slingshot_arguments(nodes: int) -> list[str]:
    """HPE Slingshot isolates each step in a virtual network (VNI). These make `srun` put all steps in the job's."""
    settings = dict(re.findall(r"^(Switch\w+) *= *(\S*)", _slurm("scontrol", "show", "config"), re.MULTILINE))
    if settings.get("SwitchType") != "switch/hpe_slingshot":
        return []
    needed, parameters = ["job_vni", "single_node_vni"], set(settings.get("SwitchParameters", "").lower().split(","))
    # Slurm refuses a step that asks for what the site does not offer.
    if lacking := [name for name in needed if not parameters & {name, f"{name}=all", f"{name}=user"}]:
        if nodes > 1:
            log.warning(
                f"Slurm's SwitchParameters lack {' and '.join(lacking)}, so the workers may not reach each other over "
                "Slingshot; if NCCL fails or is slow, run `srun jaxlm train`, which is a single step"
            )
        return []
    network = ",".join(filter(None, [os.environ.get("SLURM_NETWORK"), *needed]))
    return [f"--network={network}", *_USE_JOB_VNI]


def _address() -> Address:
    """This node's address in Slurm. A name may resolve to loopback on the node itself, so it binds every interface."""
    node = os.environ["SLURMD_NODENAME"]
    host = _slurm("sinfo", "--all", "--noheader", "--format=%o", f"--nodes={node}").split()[0]
    return Address(host, host if re.fullmatch(r"[0-9.]+", host) else "0.0.0.0")


def _slurm(*command: str, failure: type[JaxlmError] = JaxlmError) -> str:
    try:
        answer = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError(f"cannot find {command[0]}; run this on a Slurm cluster, or add --dry-run") from None
    if answer.returncode:
        raise failure(answer.stderr.strip())
    return answer.stdout.strip()
