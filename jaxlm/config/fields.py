"""What all config sections share: field types and their limits, access to fields by dotted name, and flags."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
import os
import textwrap
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from jaxlm.errors import did_you_mean, refuse


class Bound(NamedTuple):
    """The range of a numeric type, with both ends included."""

    wording: str
    low: float
    high: float = math.inf


_SMALLEST = math.ulp(0.0)
Count = Annotated[int, Bound("at least 1", 1)]
Natural = Annotated[int, Bound("at least 0", 0)]
Positive = Annotated[float, Bound("above 0", _SMALLEST)]
NonNegative = Annotated[float, Bound("at least 0", 0)]
Fraction = Annotated[float, Bound("at least 0 and below 1", 0, math.nextafter(1, 0))]
Share = Annotated[float, Bound("above 0 and at most 1", _SMALLEST, 1)]

# Upper limits, beyond what any cluster could run and short of what would overflow or hang. They are not part of the
# types, because the config in a checkpoint must always open.
MOST_STEPS = 10**12
MOST_TOKENS_IN_A_STEP = 2**30
LARGEST_NUMBER = 1e30  # for a setting that is not in LIMITS; it fits in float32
LIMITS: dict[str, int] = {
    "train.steps": MOST_STEPS,
    **dict.fromkeys(("train.batch_size", "data.seq_len", "model.width", "model.mlp_width"), 2**20),
    **dict.fromkeys(("model.layers", "model.heads", "model.kv_heads", "model.head_dim"), 2**12),
    **dict.fromkeys(("model.expert_width", "model.shared_expert_width"), 2**20),
    "model.experts": 2**12,
    **dict.fromkeys(("model.delta_key_heads", "model.delta_value_heads", "model.delta_conv_size"), 2**12),
    **dict.fromkeys(("model.delta_key_dim", "model.delta_value_dim"), 2**12),
    **dict.fromkeys(("model.vocab_size", "model.learned_positions"), 2**24),
    "lora.rank": 2**16,
    **dict.fromkeys(("train.epochs", "model.rope_original_length"), 10**9),
    "model.window": 2**31 - 1,
    **dict.fromkeys(("optim.balance_loss", "optim.router_z_loss", "optim.head_lr", "model.init_scale"), 10**6),
    **dict.fromkeys(("optim.lr", "optim.embedding_lr", "optim.weight_decay", "optim.z_loss", "lora.alpha"), 10**6),
}
_WORDS = {"true": True, "false": False, "none": None}  # in a flag


class Section:
    """Base class of the config dataclasses. The string under a field is its help."""

    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    def __new__(cls, **values: Any) -> Self:
        known = cls.__dataclass_fields__
        refuse(
            f"{cls.__name__} has no field {name!r}{did_you_mean(name, known)}" for name in values if name not in known
        )
        refuse(
            f"{name} must be a {kind.__name__}, not {value!r}"
            for name, value in values.items()
            if isinstance(kind := known[name].type, type) and issubclass(kind, Section) and not isinstance(value, kind)
        )
        return super().__new__(cls)

    def problems(self) -> Iterator[str]:
        """A message for each way in which the fields contradict each other. Each field is already valid alone."""
        return iter(())


SectionT = TypeVar("SectionT", bound=Section)


class Setting(NamedTuple):
    """One field of a config, with its dotted name."""

    name: str
    value: Any
    field: dataclasses.Field[Any]
    owner: type

    @property
    def help(self) -> str:
        return _field_docs(self.owner)[self.field.name]


def settings(section: Section, prefix: str = "") -> Iterator[Setting]:
    """Every field of `section` and of the sections inside it."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(value, Section):
            yield from settings(value, f"{prefix}{field.name}.")
        else:
            yield Setting(prefix + field.name, value, field, type(section))


def flatten(section: Section) -> dict[str, Any]:
    """Every value, by dotted name."""
    return {setting.name: setting.value for setting in settings(section)}


def override(section: SectionT, values: Mapping[str, Any]) -> SectionT:
    """A copy of `section` with new values for some dotted names. It validates nothing."""
    for name, value in values.items():
        head, _, rest = name.partition(".")
        replacement = override(getattr(section, head), {rest: value}) if rest else value
        section = dataclasses.replace(section, **{head: replacement})
    return section


def suggest_setting(name: str, known: Iterable[str], dashes: str = "") -> str:
    """`did_you_mean` for dotted names. It also finds a name that was given without its section."""
    names = list(known)
    meant = next((full for full in names if full.endswith(f".{name}")), name)
    return did_you_mean(dashes + meant, (dashes + full for full in names))


def typed(section: SectionT, prefix: str = "") -> SectionT:
    """`section` with each value in its declared type. It checks each field alone, and raises `InputError`."""
    section, problems = conform_fields(section, prefix)
    refuse(problems)
    return section


def conform_fields(
    section: SectionT, prefix: str = "", is_exempt: Callable[[str, Any], bool] | None = None
) -> tuple[SectionT, list[str]]:
    """`section` with each value in its declared type, and the problems. A bad value is replaced by its default.

    `is_exempt(name, value)` may allow a value that is beyond its limit.
    """
    problems, values = [], {}
    for name, value, field, _ in settings(section):
        if value is None and field.default is None:
            continue
        try:
            value = conform(value, field.type)
        except ValueError:
            problems.append(f"{prefix}{name} must be {describe(field.type)}, not {value!r:.200}")
            continue
        beyond_limits = list(_limit_problems(prefix + name, value))
        if beyond_limits and not (is_exempt and is_exempt(name, value)):
            problems += beyond_limits
        else:
            values[name] = value
    return override(type(section)(), values), problems


def conform(value: Any, kind: Any) -> Any:
    """Converts `value` to the type `kind`: 1e3 to an int, a path to a string, a list to a tuple.

    Raises ValueError if it is not a value of that type.
    """
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value, bound = conform(value, parts[0]), parts[1]
        if bound.low <= value <= bound.high:
            return value
    elif origin in (typing.Union, types.UnionType):
        for part in parts:
            try:
                return conform(value, part)
            except ValueError:
                continue
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        kinds = [parts[0]] * len(items) if ... in parts else parts
        return tuple(conform(item, each) for item, each in zip(items, kinds, strict=True))
    elif origin is dict:
        if isinstance(value, Mapping):
            return {conform(key, str): _plain(item) for key, item in value.items()}
    elif kind in (int, float):
        with contextlib.suppress(OverflowError):  # raised for an integer too large for a float
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
            if is_number and (kind is float or int(value) == value):
                return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is Any or isinstance(value, origin or kind):
        return value
    raise ValueError(value)


def describe(kind: Any) -> str:
    """The type `kind` in words, for help and error messages."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return f"{describe(parts[0])} {parts[1].wording}".replace(" at least", " of at least")
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(parts)
    if origin is tuple:
        return f"a list (each item {describe(parts[0])})" if ... in parts else f"[{', '.join(map(describe, parts))}]"
    if origin is dict:
        return "name=value pairs of plain data"
    words = {
        int: "an integer",
        float: "a number",
        str: "a string",
        bool: "a boolean (true or false)",
        type(None): "none",
    }
    return words.get(kind, f"a {kind.__name__}")


def _plain(value: Any) -> Any:
    """`value` in a form that survives a round trip through JSON. Raises ValueError if it is not plain data."""
    if isinstance(value, Mapping):
        return conform(value, dict[str, Any])
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if value is None or isinstance(value, bool | str):
        return value
    return conform(value, int if isinstance(value, numbers.Integral) else float)


def _limit_problems(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _limit_problems(name, item)
    elif isinstance(value, int | float) and name != "seed" and abs(value) > (most := LIMITS.get(name, LARGEST_NUMBER)):
        yield f"{name} must be at most {most:,}, not {value:,}"
    elif isinstance(value, str) and "\0" in value:
        yield f"{name} must not contain a NUL character"


@functools.cache
def _field_docs(section: type) -> dict[str, str]:
    """The string under each field, which Python keeps only in the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(doc.value).split())
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


# --- Fields as flags, such as `--optim.lr 3e-4` ---


def parse_flags(arguments: Sequence[str], section: type[Section]) -> tuple[dict[str, Any], list[str]]:
    """The values by dotted name, and the problems. A value of the wrong type is left for `checked` to report."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--") or not groups:
            groups.append(argument.split("=", 1))
        else:
            groups[-1].append(argument)

    kinds = {setting.name: setting.field.type for setting in settings(section())}
    values, problems = {}, []
    for flag, *words in groups:
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or name not in kinds:
            problems.append(f"unknown flag {flag:.200}{suggest_setting(name, kinds, dashes='--')}")
        elif words or kinds[name] in (bool, bool | None):
            values[name] = _parse_value(words or ["true"], kinds[name])
        else:
            problems.append(f"{flag} needs a value: {describe(kinds[name])}")
    return values, problems


def flags_help(config: Section) -> str:
    """Every field's flag, type, help and value in `config`, by section."""
    lines = []
    for owner, group in itertools.groupby(settings(config), lambda setting: setting.owner):
        lines += ["", str(owner.__doc__), *map(_flag_help, group)]
    return "\n".join(lines)


def _parse_value(words: list[str], kind: Any) -> Any:
    """Reads the words as Python literals if the field takes those, and as strings otherwise."""
    if typing.get_origin(kind) is dict and all("=" in word and not word.startswith("{") for word in words):
        return {name: _literal(value) for name, value in (word.split("=", 1) for word in words)}
    literals = [_literal(word) for word in words]
    as_values, as_text = (literals[0], words[0]) if len(words) == 1 else (literals, words)
    for reading in (as_values, as_text):
        with contextlib.suppress(ValueError):
            return conform(reading, kind)
    return as_values


def _literal(word: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about text that is almost Python, such as `1or2`
            value = _WORDS[word.lower()] if word.lower() in _WORDS else ast.literal_eval(word)
        repr(value)  # raises for an integer with too many digits to print in a message
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return word  # deep nesting raises the last two
    return value


def _flag_help(setting: Setting) -> str:
    value = setting.field.metadata.get("fallback") if setting.value is None else setting.value
    heading = f"  --{setting.name}: {describe(setting.field.type)}"
    text = textwrap.fill(setting.help, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"{heading}{'' if value in (None, (), {}) else f' (default: {value})'}\n{text}"
