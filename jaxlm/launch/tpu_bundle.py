"""The bundle that a TPU pod receives: this copy of jaxlm, the resolved config and pinned packages.

The launcher checks that the config can run on a pod, and writes the bundle. On the pod's first host,
`tpu_controller.sh` unpacks it and runs `tpu_supervisor.py`.
"""

import contextlib
import hashlib
import importlib.metadata
import io
import json
import os
import pprint
import re
import shlex
import sys
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from jaxlm.config import Config
from jaxlm.config.fields import flatten, override
from jaxlm.config.sections import RESUME_MODES, listed
from jaxlm.config.user_code import required_libraries, user_source_files
from jaxlm.errors import InputError
from jaxlm.launch.tpu_pod import PodRequest
from jaxlm.storage import is_remote

_PACKAGE = Path(__file__).parents[1]
_EXTRA = re.compile(r"(.*?)\s*(?:;|and)\s*extra == .(\S+).")
# Options of `gcloud` by which jaxlm finds, recognizes and cleans up its pod.
_RESERVED_OPTION = re.compile(
    r"(labels|description|metadata-from-file|node-(id|count|prefix)|zone|project|accelerator-type)(=|$)|.*startup-script"
)
# The fields of jaxlm 0.1.0, for `run_digest`. This is part of a stored format: do not add new fields.
_FIRST_FIELDS = {
    "": "allow_changes init_from out_dir resume seed",
    "checkpoint.": "every every_seconds keep",
    "data.": "bad_rows cache_dir chat_template documents holdout rename seq_len text_field tokenizer too_long "
    "train valid weights",
    "eval.": "at_end at_start batches every prompt",
    "log.": "entity every every_host group host name noise_scale per_layer profile project to",
    "lora.": "alpha also_train dropout rank targets",
    "mesh.": "data fsdp tensor",
    "model.": "activation attention_bias attention_pattern context_length head_dim heads kv_heads layers "
    "mlp_bias mlp_width norm norm_eps parallel_residual preset qk_norm rope_factor rope_fast_turns "
    "rope_fraction rope_original_length rope_scaling rope_slow_turns rope_theta tie_embeddings "
    "vocab_size width window",
    "optim.": "args beta1 beta2 clip_norm decay_share embedding_lr eps lr min_lr name schedule warmup_steps "
    "weight_decay z_loss",
    "recovery.": "compare_replicas max_rollbacks rollback snapshot_every spike stall_seconds",
    "train.": "attention batch_size deterministic epochs max_time micro_batch_size precision remat scan_layers "
    "steps stop_at tokens",
}


def shared_files(config: Config) -> dict[str, bytes]:
    """The files that every host gets, by path."""
    code = (path for path in sorted(_PACKAGE.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    installed = {found.name.lower(): found.version for found in reversed(list(importlib.metadata.distributions()))}
    texts = {
        "config.py": _config_file(flatten(config)),
        "requirements.txt": "\n".join(_requirements(config)),
        "constraints.txt": "\n".join(f"{name}=={version}" for name, version in sorted(installed.items())),
        "python-version": "{}.{}".format(*sys.version_info),
    }
    files = {f"jaxlm/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes() for path in code}
    return files | {name: f"{text}\n".encode() for name, text in texts.items()}


def write_bundle(
    path: Path, shared: Mapping[str, bytes], key: bytes, controller: Mapping[str, Any], supervisor: Mapping[str, Any]
) -> None:
    """The last three stay on the first host: its ssh key for the others, and the settings of its two programs."""
    settings = "".join(f"{name}={_bash_value(value)}\n" for name, value in controller.items())
    files = {f"shared/{name}": content for name, content in shared.items()}
    files |= {"key": key, "controller.settings": settings.encode(), "pod.json": json.dumps(supervisor).encode()}
    path.touch(0o600)  # scp keeps the mode
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o600
            archive.addfile(entry, io.BytesIO(content))


def run_digest(config: Config) -> str:
    """Identifies a run in the pod's log, by its config and the user's modules.

    A newer jaxlm must recognize a pod that an older one launched. So a field that was added after 0.1.0 counts only
    when it is not at its default, and so does a default that has changed.
    """
    first = {section + name for section, names in _FIRST_FIELDS.items() for name in names.split()}
    defaults = flatten(Config())
    values = {name: value for name, value in flatten(config).items() if name in first or value != defaults[name]}
    if values["train.remat"] == "auto":
        values["train.remat"] = "none"
    if sources := user_source_files(config):
        values["modules"] = sources
    return hashlib.sha256(_config_file(values).encode()).hexdigest()[:12]


def problems(config: Config, request: PodRequest, variables: Mapping[str, str]) -> Iterator[str]:
    """Why this config cannot run on this pod, as far as is known before anything is billed."""
    if not re.fullmatch(r"gs://[^][*?#]+", config.out_dir):  # gcloud reads these as wildcards
        yield f"out_dir must be on gs://, to outlive the pod, and must not contain *?#[]; it is {config.out_dir}"
    for setting, name in _local_inputs(config):
        yield f"{setting} names {name}, which the pod cannot see; copy it to gs://"
    for found in filter(None, map(_RESERVED_OPTION.match, request.options)):
        yield f"--gcloud cannot take {found[0].rstrip('=')}, which jaxlm sets itself"
    if config.train.attention == "cudnn":
        yield "train.attention `cudnn` needs a GPU"
    for name in _missing_libraries(config):
        yield (
            f"the pod cannot import {name}: it installs only jaxlm's dependencies; "
            f"copy the source of {name} beside the config or into the working folder, and uninstall it"
        )
    yield from _tracker_problems(config, variables)
    yield from _mesh_problems(config, request)


def _tracker_problems(config: Config, variables: Mapping[str, str]) -> Iterator[str]:
    """What a tracker keeps on the pod's disk is deleted with the pod."""
    trackers, mode = config.log.to or (), variables.get("WANDB_MODE")
    if "wandb" in trackers and mode in ("offline", "dryrun"):
        yield (
            f"WANDB_MODE={mode} keeps W&B's data on the pod, which is deleted; "
            "unset it and export WANDB_API_KEY, or take wandb out of log.to"
        )
    uri = config.log.host or variables.get("MLFLOW_TRACKING_URI", "")
    if "mlflow" in trackers and not re.match(r"databricks(-uc)?$|(?!file:|sqlite\b)[\w+-]+://", uri):
        yield (
            "MLflow would keep its data in a file on the pod, which is deleted; "
            "give a tracking server in --log.host or MLFLOW_TRACKING_URI, or take mlflow out of log.to"
        )


def _local_inputs(config: Config) -> Iterator[tuple[str, str]]:
    data = config.data
    for setting, names in [("data.train", data.train), ("data.valid", data.valid)]:
        yield from ((setting, name) for name in listed(names) if not re.match(r"builtin$|tfds:|\w+://", name))
    if config.resume not in RESUME_MODES and not is_remote(config.resume):
        yield "resume", config.resume
    # Each of these may also be a word or a Hub id.
    for setting, name in [
        ("init_from", config.init_from),
        ("objective.reference", config.objective.reference),
        ("objective.teacher", config.objective.teacher),
        ("data.tokenizer", data.tokenizer),
        ("data.chat_template", data.chat_template),
    ]:
        if name and (os.path.exists(name) or name.startswith(("/", "~", "."))):
            yield setting, name


def _mesh_problems(config: Config, request: PodRequest) -> Iterator[str]:
    from jaxlm.parallel.sharding import abstract_mesh, division_problems

    mesh = abstract_mesh(config.mesh, request.devices, request.slices)
    # The sizes of a model that is still to be downloaded are checked on the pod.
    model = Config().model if config.init_from else config.model
    found = division_problems(override(config, {"model": model.resolved()}), mesh)
    yield from (problem for problem in found if not (config.init_from and problem.startswith("model.")))


def _missing_libraries(config: Config) -> list[str]:
    """The libraries that the config's import paths need, and that the pod will not have."""
    if not (needed := required_libraries(config)):
        return []
    visited, pending = set[tuple[str, str]](), [(line, "") for line in _requirements(config)]
    while pending:
        line, parent_extra = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                    pending += [(line, extra) for line in importlib.metadata.requires(name) or ()]
    on_pod, providers = {name for name, _ in visited}, importlib.metadata.packages_distributions()
    return [name for name in needed if on_pod.isdisjoint(map(canonicalize_name, providers.get(name, ())))]


def _requirements(config: Config) -> list[str]:
    """jaxlm's own, and those of its extras for TPUs and for the config's trackers."""
    extras = ["tpu", *(config.log.to or ())]
    try:
        lines = [(line, _EXTRA.fullmatch(line)) for line in importlib.metadata.requires("jaxlm") or ()]
    except importlib.metadata.PackageNotFoundError:
        raise InputError("jaxlm must be installed to list the pod's packages; run `pip install -e .`") from None
    return [extra[1] if extra else line for line, extra in lines if not extra or extra[2] in extras]


def _config_file(values: Mapping[str, Any]) -> str:
    imports = "from jaxlm import Config\nfrom jaxlm.config.fields import override\n"
    return f"{imports}\nconfig = override(Config(), {pprint.pformat(values)})"


def _bash_value(value: object) -> str:
    return f"({shlex.join(value)})" if isinstance(value, list) else shlex.quote(str(value))
