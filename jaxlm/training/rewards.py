"""Calling GRPO's reward functions, as TRL does. The built-in ones are in `answers.py`."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import re
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxlm.config import ObjectiveConfig
from jaxlm.config.user_code import import_object, reporting_errors
from jaxlm.errors import InputError, refuse
from jaxlm.training.answers import answer_format, exact_answer, text_of

Arguments = Mapping[str, Any]  # a list with a value for each completion, except for `trainer_state`
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")

_BUILT_IN: dict[str, Callable[..., Any]] = {"exact_answer": exact_answer, "format": answer_format}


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
            + ("; map another name with --data.rename THEIRS=answer" if name == "answer" else "")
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
            completion = text_of(arguments["completions"][row])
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
            is_number = hasattr(result, "__float__") and np.ndim(result) == 0 and not isinstance(result, str)
            if result is not None and not (is_number and math.isfinite(result)):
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
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
                return result
        except SystemExit as error:  # as when it runs code that the model wrote
            return InputError(f"the reward function {path} called exit({error.code!r})")
        except InputError as error:
            return error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # a task's exit stops the loop. Its caller gets it too
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop
