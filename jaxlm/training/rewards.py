"""GRPO's reward functions: the two that are built in, and calling any of them as TRL does."""

import asyncio
import copy
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from jaxlm.config import ObjectiveConfig
from jaxlm.config.user_code import import_object, reporting_errors
from jaxlm.errors import InputError, refuse

Arguments = Mapping[str, Any]  # a list with a value for each completion, except for `trainer_state`
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII)
_MARKED = re.compile(
    r"(?<!#)####[ \t]*([-$.]*\d[^\n]*|[^\s#]+(?=\s*\Z))|\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}|<answer>((?:(?!<answer>).)+?)</answer>",
    re.S,
)
_AROUND_A_NUMBER = re.compile(r"(?:\\?[\s$%.*]|[a-zA-Z]{2,}+)*")  # words and units, but no x and no \sqrt


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion's final answer is that of the `answer` column. A row without one is not scored."""

    def score(completion: Any, expected: Any) -> float | None:
        if expected is None or expected != expected or not str(expected).strip():
            return None
        wanted, text = _value((_marked(str(expected)) or [str(expected)])[-1]), _text(completion)
        unmarked = _NUMBER.findall(text) if isinstance(wanted, Decimal) else [text]
        return float(any(_value(given) == wanted for given in (_marked(text) or unmarked)[-1:]))

    return list(map(score, completions, answer))


def answer_format(completions: Sequence[Any], **_: Any) -> list[float]:
    r"""1 if the completion ends with its one marked answer: `#### 42`, `\boxed{42}` or `<answer>42</answer>`."""
    found = ((text, list(_MARKED.finditer(text))) for text in map(_text, completions))
    return [float(len(marks) == 1 and not text[marks[0].end() :].strip(" \t\r\n.$\\])")) for text, marks in found]


_BUILT_IN: dict[str, Callable[..., Any]] = {"exact_answer": exact_answer, "format": answer_format}


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def _marked(text: str) -> list[str]:
    return ["".join(groups) for groups in _MARKED.findall(text)]


def _value(answer: str) -> Decimal | str:
    """A number, so that `$1,000.00` and `1000 eggs` equal `1000`; or else the text, without its white space."""
    if len(numbers := _NUMBER.findall(answer)) == 1 and _AROUND_A_NUMBER.fullmatch(_NUMBER.sub(" ", answer)):
        return Decimal(re.sub("[,$]", "", numbers[0]))
    return "".join(answer.split()).removesuffix(".")


class RewardError(InputError):
    """A reward function failed in the middle of a run. The state is intact, so the run saves it before it stops."""


class Rewards:
    """The functions in `objective.rewards`. `names` are for their columns of metrics."""

    def __init__(self, settings: ObjectiveConfig) -> None:
        self._functions = {
            path: _BUILT_IN.get(path) or import_object("objective.rewards", path) for path in settings.rewards
        }
        refuse(f"objective.rewards: {path} is not a function" for path, f in self._functions.items() if not callable(f))
        self._weights = np.array(settings.reward_weights or [1.0] * len(settings.rewards))
        paths = [re.findall(r"\w+", path) for path in settings.rewards]
        are_distinct = len({path[-1] for path in paths}) == len(paths)
        self.names = [path[-1] if are_distinct else "-".join(path) for path in paths]

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses a function that needs a column which the data lacks."""
        refuse(
            f"the data has a column {name!r}, which is also an argument of every reward function; "
            f"leave it out with --data.rename {name}=ignore"
            for name in ALWAYS_GIVEN
            if name in columns
        )
        refuse(
            f"objective.rewards: {path} takes {name!r}, but the data has no such column; "
            f"it gets {', '.join([*ALWAYS_GIVEN, *columns])}"
            for path, function in self._functions.items()
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.default is parameter.empty and name not in (*ALWAYS_GIVEN, *columns)
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        )

    def __call__(self, arguments: Arguments, location_of: Callable[[int], str]) -> np.ndarray:
        """[completions, functions]. It is NaN where a function returned None. `location_of` finds a row in the data."""
        return np.array([self._scores(path, arguments, location_of) for path in self._functions]).T

    def total(self, scores: np.ndarray) -> np.ndarray:
        """The weighted sum of each completion's scores, or NaN if it has none."""
        return np.where(np.isnan(scores).all(-1), np.nan, np.nansum(scores * self._weights, -1))

    def _scores(self, path: str, arguments: Arguments, location_of: Callable[[int], str]) -> list[float]:
        def blame(row: int, cause: str) -> RewardError:
            completion = _text(arguments["completions"][row])
            return RewardError(f"{cause}\nThe row is {location_of(row)}, and the completion was {completion!r:.300}")

        count, name = len(arguments["completions"]), f"the reward function {path}"
        if isinstance(results := self._call(path, arguments), InputError):
            for row in range(count):  # it took all the rows at once, so find one on which it fails alone
                alone = {
                    key: value[row : row + 1] if isinstance(value, list) else value for key, value in arguments.items()
                }
                if str(self._call(path, alone)) == str(results):
                    raise blame(row, str(results))
            raise RewardError(f"{results}\nNo row fails alone. The first of its {count} rows is {location_of(0)}")
        results = results.tolist() if hasattr(results, "tolist") else results
        if not (isinstance(results, list | tuple) and len(results) == count):
            raise RewardError(
                f"{name} must return a list of {count} numbers, one for each completion, not {results!r:.200}"
            )
        for row, result in enumerate(results):
            if not (
                result is None or (hasattr(result, "__float__") and np.ndim(result) == 0 and math.isfinite(result))
            ):
                raise blame(row, f"{name} returned {result!r:.200}, which is not a finite number")
        return [math.nan if result is None else float(result) for result in results]

    def _call(self, path: str, arguments: Arguments) -> Any:
        """The function's result, or an `InputError`. It gets copies, and only the arguments that it takes."""
        function = self._functions[path]
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        given = {name: copy.deepcopy(value) for name, value in arguments.items() if takes_all or name in parameters}
        try:
            with reporting_errors(f"the reward function {path} failed", getattr(function, "__module__", "")):
                result = function(**given)
                return asyncio.run(result) if inspect.iscoroutine(result) else result
        except InputError as error:
            return error
