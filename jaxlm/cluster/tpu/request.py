"""What pod is asked for, and whether a config can run on it, as far as is known before anything is billed."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.sections import listed
from jaxlm.errors import InputError
from jaxlm.storage import is_remote

# By family: the runtime for JAX, and how many of the units in an accelerator's name make one JAX device.
_FAMILIES = {
    "v4": ("tpu-ubuntu2204-base", 2),
    "v5litepod": ("v2-alpha-tpuv5-lite", 1),
    "v5p": ("v2-alpha-tpuv5", 2),
    "v6e": ("v2-alpha-tpuv6e", 1),
}
# jaxlm finds its pod, knows it for its own and cleans it up by these options.
_OWN_OPTION = re.compile(
    r"(labels|description|metadata-from-file|node-(id|count|prefix)|zone|project|accelerator-type)(=|$)|.*startup-script"
)


@dataclass(frozen=True)
class Request:
    accelerator: str  # as the API spells it
    slices: int
    spot: bool
    keep: bool
    options: Sequence[str]  # more of `queued-resources create`, without their dashes

    @property
    def runtime(self) -> str:
        return _FAMILIES[self.accelerator.partition("-")[0]][0]

    @property
    def devices(self) -> int:
        family, _, size = self.accelerator.partition("-")
        return self.slices * int(size) // _FAMILIES[family][1]


def accelerator_type(name: str) -> str:
    family, _, size = name.lower().replace("v5e-", "v5litepod-").partition("-")
    if family not in _FAMILIES or not re.fullmatch("[1-9][0-9]*", size) or int(size) % _FAMILIES[family][1]:
        raise InputError(f"--accelerator must be a v4, v5e, v5p or v6e with its size, such as v6e-16, not {name!r}")
    return f"{family}-{size}"


def problems(config: Config, request: Request, variables: Mapping[str, str]) -> Iterator[str]:
    if not re.fullmatch(r"gs://[^][*?#]+", config.out_dir):  # gcloud reads these as wildcards
        yield f"out_dir must be on gs://, which outlives the pod, and free of *?#[]; it is {config.out_dir}"
    for setting, name in _local_inputs(config):
        yield f"{setting} names {name}, which the pod cannot see; copy it to gs://"
    for found in filter(None, map(_OWN_OPTION.match, request.options)):
        yield f"--gcloud cannot take {found[0].rstrip('=')}, which jaxlm sets itself"
    if config.train.attention == "cudnn":
        yield "train.attention `cudnn` needs a GPU"
    if config.optim.is_imported and not re.match(r"optax[.:]", config.optim.name):
        yield f"optim.name is {config.optim.name}, which the pod cannot import; it has only optax's optimizers"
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
    if config.resume not in ("auto", "never", "must") and not is_remote(config.resume):
        yield "resume", config.resume
    # Each of these may also be a word or a Hub id.
    for setting, name in [
        ("init_from", config.init_from),
        ("data.tokenizer", data.tokenizer),
        ("data.chat_template", data.chat_template),
    ]:
        if name and (os.path.exists(name) or name.startswith(("/", "~", "."))):
            yield setting, name


def _mesh_problems(config: Config, request: Request) -> Iterator[str]:
    from jaxlm.parallel.sharding import abstract_mesh, division_problems

    mesh = abstract_mesh(config.mesh, request.devices, request.slices)
    # The sizes of a model that is still to be downloaded are checked on the pod.
    model = Config().model if config.init_from else config.model
    found = division_problems(override(config, {"model": model.resolved()}), mesh)
    yield from (problem for problem in found if not (config.init_from and problem.startswith("model.")))
