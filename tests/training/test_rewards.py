import asyncio
import math
import sys

import numpy as np
import pytest

from jaxlm import ObjectiveConfig
from jaxlm.errors import InputError
from jaxlm.training.answers import answer_format, exact_answer
from jaxlm.training.grpo import advantages
from jaxlm.training.rewards import Rewards

ARGUMENTS = {"prompts": ["a", "b", "c"], "completions": ["1", "x", "3"], "answer": ["1", "2", None]}


@pytest.mark.parametrize(
    ("completion", "answer", "is_right"),
    [
        ("9 * 2 = 18\n#### 18", "She makes 9 * 2 = $<<9*2=18>>18.\n#### 18", True),
        ("#### 17\nor 18", "#### 18", False),
        ("So she has $1,250.00.", "#### 1250", True),
        ("16-3", "-3", False),
        ("It falls to -3.", -3, True),
        ("a loss of -$5", "-5", True),
        ("1,2,3", "3", True),
        ("about .5", 0.5, True),
        ("So $\\boxed{\\$18}$, after 2 days", 18.0, True),
        ("<answer> 18 eggs </answer> 4", "18", True),
        ("\\boxed{18 or 19}", "18", False),
        ("\\boxed{\\sqrt 2}", "2", False),
        ("\\boxed{2x}", "2", False),
        ("\\boxed{\\frac{1}{ 2}}", "\\frac{1}{2}", True),
        (" Paris.", "Paris", True),
        ("#### Step 1\nThe sum is 7", "7", True),
        ("<answer>\\boxed{18}</answer>", "18", True),
        ("\\boxed{18 \\text{ eggs}}", "18", True),
        ("#### €18 (eggs)", "18", True),
        ("\\boxed{70{,}000}", "70000", True),
        ("\\boxed{70,\\!000}", "70,000", True),
        ("\\boxed{\\frac{\\sqrt{3}}{2}}", "\\frac{\\sqrt{3}}{2}", True),
        ("#### 1. Count the eggs\nThe answer is 18", "18", True),
        ("#### 18\nQuestion: 5?", "18", True),
        ("#### 5 million", "5", False),
        ("It is \N{MINUS SIGN}3", "3", False),
        ("It is 1/2", "2", False),
        ("It is 1/2", "0.5", True),
        ("It is 1/0", "1", False),
        ("NO2", "CO2", False),
        ("#### New York", "New York", True),
        ("#### 18", ["17", 18], True),
        ("#### 0.00001", 1e-05, True),
        pytest.param("#### 42 " * 2000, "42", True, id="a loop"),
        ("\\boxed{42}\n#### Explanation", "42", True),
        ("#### Answer: 42!", "42", True),
        ("#### 42 km/h", "42", True),
        ("\\boxed{x = 42^\\circ}", "42", True),
        ("<answer>42 eggs, in all</answer>", "42", True),
        ("no idea", "0", False),
    ],
)
def test_exact_answer(completion, answer, is_right):
    assert exact_answer([completion, [{"role": "assistant", "content": completion}]], [answer] * 2) == [is_right] * 2


def test_format_wants_one_marked_answer_at_the_end():
    good = ["So:\n#### 4\n", "It is $\\boxed{4}$.", "<think>2</think><answer>4</answer>"]
    bad = ["4", "####", "#### 4\n#### 5", "\\boxed{4}, or 5", "<answer>4", "#### Step 1: add the", "#### 1 #### 4"]
    assert answer_format(good + bad) == [1] * 3 + [0] * 7


def number(completions):
    return [int(text) for text in completions]


LIMIT = asyncio.Semaphore(1)


async def later(prompts, **others):
    async def request():
        async with LIMIT:
            await asyncio.sleep(0)

    await asyncio.gather(request(), request())
    prompts.clear()  # its own copy
    return np.arange(len(others["answer"]))


def exits(completions):
    return [text == "x" and sys.exit() for text in completions]


async def exits_later(completions):
    async def task():
        return exits(completions)

    return (await asyncio.gather(task()))[0]


def too_few(**_):
    return [1]


def text(completions):
    return completions


def infinite(completions):
    return [0, 1, -math.inf]


def rewards_of(*names, **settings):
    paths = tuple(name if name == "exact_answer" else f"{__name__}.{name}" for name in names)
    return Rewards(ObjectiveConfig(name="grpo", rewards=paths, **settings))


def test_weights_apply_and_none_is_left_out():
    rewards = rewards_of("later", "exact_answer", reward_weights=(0.5, 2))
    assert [rewards.total(rewards(ARGUMENTS, str)).tolist() for _ in range(2)] == [[2, 0.5, 1]] * 2
    assert (rewards.names, ARGUMENTS["prompts"]) == (["later", "exact_answer"], ["a", "b", "c"])


def test_advantages_by_hand():
    found = advantages(np.array([[1, 2, 3], [5, 5, 5], [0, math.nan, 2], [math.nan, 1, math.nan], [math.nan] * 3]))
    half = 0.5**0.5
    np.testing.assert_allclose(found, [[-1, 0, 1], [0, 0, 0], [-half, 0, half], [0, 0, 0], [0, 0, 0]], atol=2e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("number", r"\.number failed at .*test_rewards\.py:\d+: ValueError: .*\nThe row is line 1, and .* was 'x'"),
        ("exits", r"\.exits called exit\(None\)\nThe row is line 1"),
        ("exits_later", r"\.exits_later called exit\(None\)\nThe row is line 1"),
        ("too_few", r"\.too_few must return a list of 3 numbers"),
        ("text", r"\.text returned '1', which is not a finite number\nThe row is line 0"),
        ("infinite", r"\.infinite returned -inf.*\nThe row is line 2"),
    ],
)
def test_a_failure_names_the_function_and_the_row(name, message):
    with pytest.raises(InputError, match=message):
        rewards_of(name)(ARGUMENTS, lambda row: f"line {row}")


def test_a_missing_column_is_refused():
    with pytest.raises(InputError, match=r"exact_answer takes 'answer', but the data has no such column.*solution"):
        rewards_of("exact_answer").check_columns(["solution"])
