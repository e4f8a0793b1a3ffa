"""Everything that can be wrong with a config on its own, found in one pass."""

from collections.abc import Iterator, Sequence

from jaxlm.config.fields import conform, describe, flatten, override, settings
from jaxlm.config.model import ModelConfig
from jaxlm.config.sections import BUDGETS, Config
from jaxlm.errors import refuse


def checked(config: Config, problems: Sequence[str] = ()) -> Config:
    """`config` with each value in its declared type. Raises its problems, with those found earlier."""
    found, values = list(problems), {}
    for name, value, field, _ in settings(config):
        if value is None and field.default is None:
            continue
        try:
            values[name] = conform(value, field.type)
        except ValueError:
            found.append(f"{name} must be {describe(field.type)}, not {value!r}")
    # A bad value gives way to its default, so that the rules between the other fields still run.
    config = override(Config(), values)
    if not any(problem.startswith("model.") for problem in found):
        found += _model_problems(config.model)
    if not any(problem.startswith(("train.", "optim.", "data.")) for problem in found):
        found += _run_problems(config)
    refuse(found)
    return config


def _model_problems(given: ModelConfig) -> Iterator[str]:
    model = given.resolved()
    if given.head_dim is None and model.width % model.heads:
        yield f"model.heads ({model.heads}) must divide model.width ({model.width})"
    elif model.head_dim % 2:
        yield f"rotary embeddings need an even head size, not {model.head_dim}"
    if model.heads % model.kv_heads:
        yield f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})"


def _run_problems(config: Config) -> Iterator[str]:
    values = flatten(config)
    budgets = [name for name in BUDGETS if values[name] is not None]
    if len(budgets) != 1:
        yield f"give exactly one of {', '.join(BUDGETS)}; found {' and '.join(budgets) or 'none'}"
    if (config.optim.min_lr or 0) > config.optim.lr:
        yield f"optim.min_lr ({config.optim.min_lr}) must not exceed optim.lr ({config.optim.lr})"
    if not config.data.train:
        yield "data.train names no source"
    if not config.out_dir:
        yield "out_dir is empty"
