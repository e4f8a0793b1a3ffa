"""What all config sections share: field types, their bounds and limits, and access to fields by dotted name."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    "model.vocab_size": 2**24,
    "lora.rank": 2**16,
    **dict.fromkeys(("train.epochs", "model.rope_original_length"), 10**9),
    "model.window": 2**31 - 1,
    **dict.fromkeys(("optim.lr", "optim.embedding_lr", "optim.weight_decay", "optim.z_loss", "lora.alpha"), 10**6),
}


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
        return tuple(conform(item, parts[0]) for item in items)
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
        return f"a list (each item {describe(parts[0])})"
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
