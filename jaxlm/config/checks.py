"""Everything that can be wrong with a config on its own, found in one pass."""

from collections.abc import Sequence

from jaxlm.config.fields import Section, conform, describe, override, settings
from jaxlm.config.sections import Config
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
    config = override(Config(), values)
    for prefix, section in [*((f"{name}.", value) for name, value in vars(config).items()), ("", config)]:
        if section is config.model and config.init_from:
            continue  # only a part of the model's settings: `ModelConfig.over` checks the whole
        # A bad value gave way to its default, about which the section's own rules would only mislead.
        if isinstance(section, Section) and not any(problem.startswith(prefix) for problem in found):
            found += section.problems()
    refuse(found)
    return config
