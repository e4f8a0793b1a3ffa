"""The built-in rewards for GSM8K-like data: finding a completion's final answer, and comparing it."""

import contextlib
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?{_DIGITS}(?:/\d+|e-?\d\d?\b)?", re.ASCII)
_IN_BRACES = r"(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})+"  # nested three deep
_MARKED = re.compile(
    # `####` also starts a Markdown heading, so it counts only before a number that ends the line, but for its unit.
    rf"(?<!#)####[ \t]*(?:Answer:[ \t]*)?([-$€£¥*]*{_DIGITS}(?:/\d+)?%?(?: [a-z(/)]+)?)(?=[.!* \t\r]*(?:\n|####|\Z))"
    rf"|\\boxed\{{({_IN_BRACES})\}}|<answer>((?:(?!<answer>).)+?)</answer>",
    re.S,
)
_LAST_LINE = re.compile(r"(?<!#)####[ \t]*([^#\n]+)\Z")  # for an answer that is not a number
_DECORATION = re.compile(r"^\s*[a-z]\s*=|\^\{?\\circ\}?|\\?[$€£¥%]|\\[!, ]|\*\*|\{(?=,\})|(?<=\{,)\}")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_UNITS = re.compile(r"(?:[\s.,:!()]|(?<=[a-z])/|[a-zA-Z]++)*")  # but no \sqrt
_CHANGES_THE_VALUE = re.compile(r"\b(?:minus|negative|not|hundred|thousand|[mb]illion|dozen)\b|\d[a-z]\b", re.I)


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion's final answer is that of the `answer` column, or any of a list there."""

    def score(completion: Any, expected: Any) -> float | None:
        accepted = [str(each) for each in (expected if isinstance(expected, list) else [expected]) if _is_given(each)]
        return float(any(_is_right(text_of(completion), each) for each in accepted)) if accepted else None

    return list(map(score, completions, answer))


def answer_format(completions: Sequence[Any], **_: Any) -> list[float]:
    r"""1 if the completion ends with its one marked answer: `#### 42`, `\boxed{42}` or `<answer>42</answer>`."""
    found = ((text, list(_MARKED.finditer(text))) for text in map(text_of, completions))
    return [float(len(marks) == 1 and not text[marks[0].end() :].strip(" \t\r\n.$\\])*!")) for text, marks in found]


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def _is_given(answer: Any) -> bool:
    return answer is not None and answer == answer and bool(str(answer).strip())


def _is_right(completion: str, expected: str) -> bool:
    marked, wanted = _last_marked(completion), _plain(_last_marked(expected) or _after_hashes(expected))
    if (value := _value(wanted)) is None:
        return "".join(_plain(marked or _after_hashes(completion)).split()) == "".join(wanted.split())
    numbers = _NUMBER.findall(given := _plain(marked or completion))
    if marked and (
        len(numbers) > 1 or _CHANGES_THE_VALUE.search(given) or not _UNITS.fullmatch(_NUMBER.sub(" ", given))
    ):
        return False
    return bool(numbers) and _value(numbers[-1]) == value


def _last_marked(text: str) -> str | None:
    """The innermost, if one mark holds another."""
    marks = ["".join(groups) for groups in _MARKED.findall(text)]
    return (_last_marked(marks[-1]) or marks[-1]) if marks else None


def _after_hashes(text: str) -> str:
    return found[1] if (found := _LAST_LINE.search(text.rstrip())) else text


def _plain(text: str) -> str:
    return _DECORATION.sub("", _LATEX_TEXT.sub(r" \1", text)).replace("\N{MINUS SIGN}", "-").strip().removesuffix(".")


def _value(text: str) -> Fraction | None:
    """If the whole text is a number."""
    with contextlib.suppress(ValueError, ZeroDivisionError):
        return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) else None
    return None
