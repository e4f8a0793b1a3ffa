"""What all config sections share: typed fields with bounds, addressed by dotted names."""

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
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from jaxlm.errors import did_you_mean, refuse


class Bound(NamedTuple):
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


class Section:
    """Base of the config dataclasses. The string under a field is its help."""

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
        """What is wrong between fields, each of which is valid alone."""
        return iter(())


SectionT = TypeVar("SectionT", bound=Section)


class Setting(NamedTuple):
    """One field, somewhere below a section."""

    name: str
    value: Any
    field: dataclasses.Field[Any]
    owner: type

    @property
    def help(self) -> str:
        return _field_docs(self.owner)[self.field.name]


def settings(section: Section, prefix: str = "") -> Iterator[Setting]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(value, Section):
            yield from settings(value, f"{prefix}{field.name}.")
        else:
            yield Setting(prefix + field.name, value, field, type(section))


def flatten(section: Section) -> dict[str, Any]:
    return {setting.name: setting.value for setting in settings(section)}


def override(section: SectionT, values: Mapping[str, Any]) -> SectionT:
    """A copy of `section` with new values for some dotted names."""
    for name, value in values.items():
        head, _, rest = name.partition(".")
        replacement = override(getattr(section, head), {rest: value}) if rest else value
        section = dataclasses.replace(section, **{head: replacement})
    return section


def conform(value: Any, kind: Any) -> Any:
    """`value` in the one form that `kind` names: 1e3 as an int, a path as a string, a list as a tuple.

    Raises ValueError if it has no such form.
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
        with contextlib.suppress(OverflowError):  # of an integer that no float holds
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
            if is_number and (kind is float or int(value) == value):
                return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is Any or isinstance(value, origin or kind):
        return value
    raise ValueError(value)


def _plain(value: Any) -> Any:
    """`value` in a form that it keeps on its way through JSON. Raises ValueError if it is not plain data."""
    if isinstance(value, Mapping):
        return conform(value, dict[str, Any])
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if value is None or isinstance(value, bool | str):
        return value
    return conform(value, int if isinstance(value, numbers.Integral) else float)


def describe(kind: Any) -> str:
    """The values that `kind` takes, in words."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return f"{describe(parts[0])} {parts[1].wording}".replace(" at least", " of at least")
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(parts)
    if origin is tuple:
        return f"a list, each item {describe(parts[0])}"
    if origin is dict:
        return "name=value pairs of plain data"
    words = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "none"}
    return words.get(kind, f"a {kind.__name__}")


@functools.cache
def _field_docs(section: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(doc.value).split())
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


MOST_STEPS = 10**12
MOST_TOKENS_IN_A_STEP = 2**30
LARGEST_NUMBER = 1e30  # for any other setting; float32 holds it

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


def limit_problems(name: str, value: Any) -> Iterator[str]:
    """Of a value in its declared type. A saved run's config is not held to these, so that it always opens."""
    if isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from limit_problems(name, item)
    elif isinstance(value, int | float) and name != "seed" and abs(value) > (most := LIMITS.get(name, LARGEST_NUMBER)):
        yield f"{name} must be at most {most:,}, not {value:,}"
    elif isinstance(value, str) and "\0" in value:
        yield f"{name} must not hold a NUL character"


def typed(section: SectionT, prefix: str = "") -> SectionT:
    """One section with each value in its declared type, and no check between its fields."""
    section, found = conformed(section, prefix)
    refuse(found)
    return section


def conformed(section: SectionT, prefix: str = "", is_exempt: Any = None) -> tuple[SectionT, list[str]]:
    found, values = [], {}
    for name, value, field, _ in settings(section):
        if value is None and field.default is None:
            continue
        try:
            value = conform(value, field.type)
        except ValueError:
            found.append(f"{prefix}{name} must be {describe(field.type)}, not {value!r:.200}")
            continue
        problems = list(limit_problems(prefix + name, value))
        if problems and not (is_exempt and is_exempt(name, value)):
            found += problems
        else:
            values[name] = value
    return override(type(section)(), values), found
