"""Train on a cluster, under a supervisor that restarts failed workers. The flags of `jaxlm train` follow `--`."""

import argparse
import contextlib
import dataclasses
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxlm.cli.options import config_parser, parse_with_config
from jaxlm.config import Config
from jaxlm.config.user_code import collect_user_code, use_user_code
from jaxlm.errors import InputError, printable
from jaxlm.launch import hosts, slurm, tpu
from jaxlm.launch.slots import PORTABLE_VARIABLES, forwarded_variables
from jaxlm.launch.supervisor import Job, RestartPolicy, Supervisor
from jaxlm.launch.tpu_pod import Pod, PodRequest, accelerator_type
from jaxlm.launch.workers import Address
from jaxlm.storage import is_remote

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments[:split])
    if unknown:
        parser.error(f"unknown option {printable(unknown[0])}; the flags of `jaxlm train` go after a lone --")
    options.launch(options, arguments[split + 1 :])


def _local(options: argparse.Namespace, training: Sequence[str]) -> None:
    job, slots = _job(training), hosts.local_slots(options.processes)
    is_one_slice = "TPU_VISIBLE_CHIPS" in slots[0].environment  # a TPU slice needs all of its chips
    policy = RestartPolicy(options.restarts, shrink_after=0) if is_one_slice else _policy(options)
    Supervisor(job, slots, policy).run()


def _hosts(options: argparse.Namespace, training: Sequence[str]) -> None:
    job, variables = _job(training), forwarded_variables(hosts.HOST_VARIABLES, options.env)
    if options.hostfile is None:
        return Supervisor(job, hosts.localhost_slots(options.include, options.exclude), _policy(options)).run()
    chosen = hosts.filter_hosts(hosts.read_hostfile(options.hostfile), options.include, options.exclude)
    is_relative = not (is_remote(job.config.out_dir) or job.config.out_dir.startswith(("/", "~")))
    slots, address = hosts.ssh_slots(chosen, options.ssh, options.python, variables, need_folder=is_relative)
    address = Address(options.address, options.address) if options.address else address
    return Supervisor(job, slots, _policy(options), address).run()


def _slurm(options: argparse.Namespace, training: Sequence[str]) -> None:
    if options.here:
        return slurm.supervise_job(_requeueable(_job_in_allocation(options.record, training)), _policy(options))
    sizes = options.nodes, options.gpus_per_node, options.cpus_per_task
    job, allocation = _job(training), slurm.Allocation(*sizes, options.time, options.save_seconds, options.sbatch)
    if options.dry_run:
        return print(slurm.batch_script(_requeueable(job), allocation, _policy(options)), end="")
    return print(slurm.submit(_requeueable(job), allocation, _policy(options)))


def _tpu(options: argparse.Namespace, training: Sequence[str]) -> None:
    pod = Pod(options.name, options.zone, options.project, options.dry_run)
    if options.action != "run":
        return _tpu_action(pod, options.action, options.rank)
    accelerator = accelerator_type(options.accelerator)
    request = PodRequest(accelerator, options.slices, options.spot, options.keep, options.gcloud)
    job, variables = _job(training), forwarded_variables(PORTABLE_VARIABLES, options.env)
    with _jax_on_cpu():  # the check of the mesh imports JAX
        launcher = tpu.TpuLauncher(pod, request, _requeueable(job), variables, options.restarts)
    return launcher.print_commands() if options.dry_run else launcher.run()


def _tpu_action(pod: Pod, action: str, rank: int | None) -> None:
    if pod.dry_run:
        raise InputError(f"--dry-run is for a launch, not for {action}")
    if not (resource := pod.find()):
        raise InputError(f"there is no pod {pod.name} in {pod.zone}; if its run has ended, see OUT_DIR/launch for logs")
    if action == "stop":
        return tpu.stop(pod, resource)
    if action == "logs" and rank is not None:
        return print(printable(pod.run(resource, f"cat {resource.home}/current/logs/rank-{rank}.log")), end="")
    latest = pod.read_log(resource.out_dir)
    has_started = latest.uid == resource.uid
    lines = list(latest.lines.values()) if has_started else ["The run has not started"]
    if action == "status":
        unhealthy = sorted(pod.unhealthy_states(resource)) if resource.state == "ACTIVE" else []
        lines = [f"{pod.name} is {' and '.join([resource.state, *unhealthy])}: {resource.summary}", lines[-1]]
        if has_started and latest.code is not None:
            lines.append(f"The run ended with code {latest.code}")
    return print(*map(printable, lines), sep="\n")


def _job(training: Sequence[str]) -> Job:
    """Reads the config and the user's modules, once for the whole launch."""
    config, code = collect_user_code(lambda: _config(training))
    if code.modules:
        log.info(f"Your modules that the workers get: {', '.join(sorted(code.modules))}")
    return Job(config, training, code)


def _requeueable(job: Job) -> Job:
    if job.config.resume == "start_over":
        raise InputError(
            "a job that is preempted could not tell whether it has started over already; "
            f"move or delete {job.config.out_dir}, or choose another out_dir"
        )
    return job


def _job_in_allocation(record_path: Path | None, training: Sequence[str]) -> Job:
    """The job as it was first launched, even if Slurm has queued or requeued it since."""
    if record := slurm.find_record(record_path, training):
        out_dir, code = record
        use_user_code(code)
        return Job(dataclasses.replace(_config(training), out_dir=out_dir), training, code)
    job = _job(training)
    slurm.record_for_requeue(job)
    return job


def _config(training: Sequence[str]) -> Config:
    with _jax_on_cpu():
        return parse_with_config(config_parser("launch TARGET --", __doc__), training)[1]


@contextlib.contextmanager
def _jax_on_cpu() -> Iterator[None]:
    """If the block imports JAX, as a config file may, it leaves the accelerators to the workers.

    JAX reads this variable once, on import. The workers must not inherit it.
    """
    before, os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS"), "cpu"
    try:
        yield
    finally:
        os.environ.pop("JAX_PLATFORMS", None)
        if before is not None:
            os.environ["JAX_PLATFORMS"] = before


def _policy(options: argparse.Namespace) -> RestartPolicy:
    return RestartPolicy(options.restarts, options.shrink_after)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxlm launch", description=__doc__)
    targets = parser.add_subparsers(required=True, metavar="TARGET")

    def target(name: str, launch: Callable[..., None], purpose: str) -> Callable[..., None]:
        own = targets.add_parser(name, help=purpose, description=f"Train {purpose}.", allow_abbrev=False)
        own.set_defaults(launch=launch)

        def option(flag: str, help: str, **details: Any) -> None:
            default = " (default: %(default)s)" if details.get("default") else ""
            own.add_argument(*dict.fromkeys([flag, flag.replace("_", "-")]), help=help + default, **details)

        restarts = "give up after this many restarts in a row that reach no new step"
        option("--restarts", restarts, type=_natural, default=RestartPolicy.restarts)
        if name != "tpu":
            drop = "continue without a worker after it fails this many times in a row; 0 is never"
            option("--shrink_after", drop, type=_natural, default=RestartPolicy.shrink_after)
        return option

    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    option = target("local", _local, "on this machine")
    option("--processes", "number of workers; one uses all devices, several use one each", type=_count, default=1)

    option = target("hosts", _hosts, "on a list of hosts, over ssh")
    option("--hostfile", "a file of lines such as `node1 slots=8`; by default, this machine alone", type=Path)
    option("--include", "use only these hosts and GPUs, as in node1:0,2@node2")
    option("--exclude", "leave out these hosts and GPUs, written as for --include")
    option("--ssh", "the ssh command, with any options", type=shlex.split, default="ssh")
    option("--python", "path of the Python on the hosts that has jaxlm installed", default=sys.executable)
    option("--address", "this machine's IPv4 address; by default, the one that the hosts see ssh come from")
    option("--env", "more environment variables to send to the workers", metavar="NAME", **several)

    option = target("slurm", _slurm, "in a Slurm job that requeues itself")
    option("--nodes", "number of nodes", type=_count, default=1)
    option("--gpus_per_node", "one worker for each GPU; 0 runs one CPU worker per node", type=_natural, default=8)
    option("--cpus_per_task", "CPU cores for each worker", type=_count, default=4)
    option("--time", "time limit before a requeue, as MINUTES or [DAYS-]HH:MM:SS", type=_minutes, default="4:00:00")
    option("--save_seconds", "save a checkpoint this long before the time limit", type=_count, default=300)
    option("--sbatch", "more sbatch options, as in partition=gpu exclusive", type=_bare, metavar="OPTION", **several)
    option("--dry_run", "print the batch script, and submit nothing", action="store_true")
    option("--here", "in your own batch script: train in its allocation, and submit nothing", action="store_true")
    option("--record", argparse.SUPPRESS, type=Path)  # in the script that `slurm.submit` writes

    option = target("tpu", _tpu, "on a Cloud TPU pod that is deleted when the run ends")
    actions = "start the run or attach to it; show the pod's state; print its log; save and delete the pod"
    option("action", actions, nargs="?", choices=["run", "status", "logs", "stop"], default="run")
    option("--name", "name of the pod's queued resource", required=True)
    option("--zone", "Google Cloud zone, such as us-east5-b", required=True)
    option("--project", "Google Cloud project; by default, gcloud's")
    option("--accelerator", "TPU type and size, such as v6e-16", default="")
    option("--slices", "number of slices of that accelerator, for multislice training", type=_count, default=1)
    option("--spot", "use spot capacity, and by default save every 10 minutes", action="store_true")
    option("--keep", "do not delete the pod when the run ends", action="store_true")
    option("--gcloud", "more gcloud create options, as in network=mine", type=_bare, metavar="OPTION", **several)
    option("--env", "more environment variables to send to the workers", metavar="NAME", **several)
    option("--rank", "with `logs`: print the output of this worker", type=_natural)
    option("--dry_run", "print the gcloud commands, and run none", action="store_true")
    return parser


def _natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    return _natural(text, least=1)


def _minutes(text: str) -> int:
    """Slurm also takes 4:00, for four minutes, which is seldom what was meant."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)|(\d+)", text)):
        raise argparse.ArgumentTypeError(f"must be MINUTES or [DAYS-]HH:MM:SS, not {text!r}")
    days, hours, minutes, seconds, plain = (int(part or 0) for part in match.groups())
    return plain + 60 * (24 * days + hours) + minutes + math.ceil(seconds / 60)


def _bare(text: str) -> str:
    """Another program's long option, without its dashes."""
    if not re.fullmatch(r"(--)?[a-z][a-z-]+(=.*)?", text):
        raise argparse.ArgumentTypeError(f"must be a long option, as NAME or NAME=VALUE, not {text!r}")
    return text.removeprefix("--")
