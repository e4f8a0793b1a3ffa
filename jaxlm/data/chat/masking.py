"""Which tokens of a rendered conversation the assistant wrote.

A template need not say, and may rewrite earlier turns, so the conversation is rendered again with a mark at the end
of each message. A turn starts where the generation prompt after the previous mark ends, and closes with the next stop
token. Each step is checked against the true rendering: what is not certain is a bad row.
"""

import bisect
import datetime
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config.sections import REASONING_FIELDS
from jaxlm.data.chat.conversation import TOO_DEEP, Conversation
from jaxlm.data.chat.losses import MarkedText, describe, find_losses
from jaxlm.data.chat.messages import Fields, function_name
from jaxlm.data.chat.rendering import render_chat
from jaxlm.data.chat.rewriting import HIDDEN, in_strictest_form, with_reasoning_inline, with_results_unwrapped
from jaxlm.data.chat.sandbox import TemplateTimeout
from jaxlm.data.record import NOT_UTF8, BadRow, utf8_size
from jaxlm.data.tokenizer import JsonTokenizer
from jaxlm.errors import InputError

TRAINING_DATE = datetime.datetime(2025, 1, 1)  # for templates that tell the date: a run is the same on any day

# Code points that Unicode has not assigned. The first breaks up a stop token that the data spells
# out, and tells a called function's name from a mention of it.
_BREAK, _FIRST_MARK = "\U000a0000", 0xA0001
_MARKS = re.compile("[\U000a0000-\U000dffff]")
_MESSAGE_MARKS = re.compile("[\U000a0001-\U000dffff]")
# A generation prompt may open the reasoning, which the template drops from finished turns.
_OPENED_REASONING = re.compile(r"(</?\w+>\s*)+\Z")
_TOOL_RESULT_END = "</tool_response>"
_WRAPPED_TWICE = re.compile(r"<tool_response>\s*<tool_response>")
_USE_TOOLS = "set data.chat_template to one that knows tools, such as chatml or plain"


class Masked(NamedTuple):
    ids: np.ndarray
    trains: np.ndarray  # bool: whether the token is a target
    characters: int
    loss: str  # what the row holds that its rendering lacks, and how to train on that; empty if nothing


class _Turn(NamedTuple):
    """Places in the rendered text."""

    start: int
    stop_token: int
    end: int


class Masker:
    def __init__(self, tokenizer: JsonTokenizer, keeps_reasoning: bool = False) -> None:
        self._tokenizer, self._keeps_reasoning = tokenizer, keeps_reasoning
        stops = [text for index, text in tokenizer.added_tokens.items() if index in tokenizer.stop_ids]
        self._stops = re.compile("|".join(map(re.escape, stops)))

    def __call__(self, conversation: Conversation) -> Masked | BadRow:
        try:
            try:
                return self._masked(conversation, len(conversation.messages))
            except InputError:
                if conversation.version == 1 or (strict := in_strictest_form(conversation)) == conversation:
                    raise
                return self._masked(strict, len(conversation.messages))
        except TemplateTimeout as error:
            raise TemplateTimeout(f"{conversation.place}: {error}") from None
        except InputError as error:
            return BadRow(conversation.place, str(error))
        except RecursionError:
            return BadRow(conversation.place, TOO_DEEP)

    def _masked(self, conversation: Conversation, given: int) -> Masked:
        """The row has `given` messages. Any that the conversation lacks were first, and were merged into others."""
        text, is_old = self._render(conversation), conversation.version == 1
        if utf8_size(text) is None:
            raise InputError(NOT_UTF8)
        if (
            not is_old
            and _WRAPPED_TWICE.search(text)
            and (bare := with_results_unwrapped(conversation)) != conversation
        ):
            return self._masked(bare, given)
        if unseen := [name for name in map(function_name, conversation.tools or []) if str(name) not in text]:
            raise InputError(f"the chat template leaves out the tool {unseen[0]}; {_USE_TOOLS}")
        with_marks = self._with_marks(conversation)
        marked = self._render(with_marks)
        if _MARKS.sub("", marked) != text:
            raise InputError("cannot tell which text is the assistant's: the chat template rewrites the messages")
        for number, message in enumerate(conversation.messages):
            if message["role"] == "system" and message["content"].strip() and _mark(number) not in marked:
                return self._masked(self._system_prompt_moved(conversation), given)

        losses = [] if is_old or _is_plainly_whole(with_marks, marked) else find_losses(conversation, self._render)
        if self._keeps_reasoning:
            moved = with_reasoning_inline(conversation, {number for kind, number in losses if kind == "reasoning"})
            if moved != conversation:
                return self._masked(moved, given)
        ids, trains = self._tokenized(text, list(self._turns(with_marks, marked)))
        loss = describe(losses, given - len(conversation.messages) + 1, self._keeps_reasoning) if losses else ""
        return Masked(ids, trains, len(text), loss)

    def _with_marks(self, conversation: Conversation) -> Conversation:
        messages = list(map(_marked, self._broken_up(conversation.messages), range(len(conversation.messages))))
        if conversation.version > 1:
            for message, original in zip(messages, conversation.messages, strict=True):
                message["content"] = MarkedText(message["content"], original["content"])
        tools, variables = self._broken_up(conversation.tools), self._broken_up(conversation.variables)
        return conversation._replace(messages=messages, tools=tools, variables=variables)

    def _system_prompt_moved(self, conversation: Conversation) -> Conversation:
        """Mistral's template shows it only while the user speaks last, at the start of that message. So it goes there,
        provided that this gives the very prompt that the model will get when it is asked for the last answer."""
        system, *rest = conversation.messages
        questions = [number for number, message in enumerate(rest) if message["role"] == "user"]
        if system["role"] == "system" and questions:
            last, question = questions[-1], rest[questions[-1]]["content"]
            both = f"{system['content']}\n\n{question}"
            rest[last] = rest[last] | {"content": MarkedText(both, question) if conversation.version > 1 else both}
            moved = conversation._replace(messages=rest, trained=[number - 1 for number in conversation.trained])
            if self._prompt(moved, last + 1) == self._prompt(conversation, last + 2):
                return moved
        raise InputError(
            "the chat template leaves out the system prompt; put it in a user's message, or set data.chat_template"
        )

    def _turns(self, conversation: Conversation, marked: str) -> Iterator[_Turn]:
        """`marked` is the rendering of this conversation, which has the marks."""
        marks = [match.start() for match in _MARKS.finditer(marked)]
        for number in conversation.trained:
            unsure = f"cannot tell which text is message {number + 1}: the chat template"
            before, own = _mark(number - 1), _mark(number)
            if marked.count(before) != 1:
                raise InputError(f"{unsure} drops or repeats the message before it")
            start = marked.index(before)
            prompt = self._prompt(conversation, number)
            prompt = prompt[prompt.find(before) :]
            header = prompt if marked.startswith(prompt, start) else _OPENED_REASONING.sub("", prompt)
            if not (header.startswith(before) and marked.startswith(header, start)):
                raise InputError(f"{unsure} does not put it after its generation prompt")
            start += len(header)

            calls = conversation.messages[number].get("tool_calls", [])
            said = marked.find(own, start) + 1 or (start if calls else 0)  # many show either the text or the calls
            stop = self._stops.search(marked, said) if said else None
            if not stop or set(_MESSAGE_MARKS.findall(marked, start, stop.start())) - {own}:
                raise InputError(f"{unsure} drops it, or does not close it with a stop token")
            if unseen := [name for name in map(function_name, calls) if str(name) not in marked[start : stop.end()]]:
                name = str(unseen[0]).removesuffix(_BREAK)
                raise InputError(f"the chat template leaves out the call to {name}; {_USE_TOOLS}")
            yield _Turn(*(place - bisect.bisect_left(marks, place) for place in (start, *stop.span())))

    def _tokenized(self, text: str, turns: Sequence[_Turn]) -> tuple[np.ndarray, np.ndarray]:
        """Tokenizers need not give offsets, but they start afresh at a stop token, so tokens are counted from one."""
        origins = [0, *(turn.stop_token for turn in turns)]
        parts = [
            text[origin:end] for origin, turn in zip(origins, turns, strict=False) for end in (turn.start, turn.end)
        ]
        ids, *encoded = self._tokenizer.encode_rendered([text, *parts])
        trains, origin = np.zeros(len(ids), bool), 0
        for prompt, whole in zip(encoded[::2], encoded[1::2], strict=True):
            end = origin + len(whole)
            if whole[-1] not in self._tokenizer.stop_ids or not np.array_equal(whole, ids[origin:end]):
                raise InputError("cannot tell which tokens are the assistant's: the tokenizer splits the stop token")
            # A token that joins the header's last space to the answer's first word is the assistant's.
            shared = min(len(prompt), len(whole) - 1)
            given = np.append(prompt[:shared] == whole[:shared], False).argmin()
            trains[origin + given : end], origin = True, end - 1
        return ids, trains

    def _prompt(self, conversation: Conversation, number: int) -> str:
        """What the model is given when it is to write this message."""
        return self._render(conversation._replace(messages=conversation.messages[:number]), add_generation_prompt=True)

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        messages, tools, variables = conversation.messages, conversation.tools, conversation.variables
        try:
            text = render_chat(self._tokenizer, messages, tools, add_generation_prompt, TRAINING_DATE, variables)
        except InputError as error:
            raise type(error)(f"{error} (--data.chat_template chatml or plain takes any conversation)") from None
        return text.replace(HIDDEN, "") if self._keeps_reasoning else text

    def _broken_up(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._broken_up, value))
        if isinstance(value, dict):
            return {self._broken_up(name): self._broken_up(item) for name, item in value.items()}
        return self._stops.sub(lambda stop: _BREAK.join(stop[0]), value) if isinstance(value, str) else value


def _is_plainly_whole(conversation: Conversation, marked: str) -> bool:
    """Whether it has only text, all of which the rendering spells out. Most have, and need no search for losses."""
    if conversation.tools or conversation.variables:
        return False
    return all(
        message.keys().isdisjoint(["tool_calls", *REASONING_FIELDS]) and message["content"].strip() in marked
        for message in conversation.messages
    )


def _mark(number: int) -> str:
    return chr(_FIRST_MARK + number)


def _marked(message: Fields, number: int) -> Fields:
    """Of a copy of a message. The mark goes before any white space at the end, which a template may trim."""
    content = message["content"]
    for call in message.get("tool_calls", []):
        call["function"]["name"] += _BREAK
    end = len(content.rstrip())
    # A template may lay out a turn differently when it says nothing, or nothing but its reasoning before a call.
    only_reasons = "tool_calls" in message and content[:end].endswith("</think>")
    if message["role"] == "assistant" and (not end or only_reasons):
        return message
    if content[:end].endswith(_TOOL_RESULT_END):  # by which Qwen3's tells a result from a question
        end -= len(_TOOL_RESULT_END)
    return message | {"content": content[:end] + _mark(number) + content[end:]}
