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

from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.messages import Fields, function_name
from jaxlm.data.chat.rendering import render_chat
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
_USE_TOOLS = "set data.chat_template to one that knows tools, such as chatml"


class Masked(NamedTuple):
    ids: np.ndarray
    trains: np.ndarray  # bool: whether the token is a target
    characters: int


class _Turn(NamedTuple):
    """Places in the rendered text."""

    start: int
    stop_token: int
    end: int


class Masker:
    def __init__(self, tokenizer: JsonTokenizer) -> None:
        self._tokenizer = tokenizer
        stops = [text for index, text in tokenizer.added_tokens.items() if index in tokenizer.stop_ids]
        self._stops = re.compile("|".join(map(re.escape, stops)))

    def __call__(self, conversation: Conversation) -> Masked | BadRow:
        try:
            return self._masked(conversation)
        except InputError as error:
            return BadRow(conversation.place, str(error))

    def _masked(self, conversation: Conversation) -> Masked:
        text = self._render(conversation.messages, conversation.tools)
        if utf8_size(text) is None:
            raise InputError(NOT_UTF8)
        if unseen := [name for name in map(function_name, conversation.tools or []) if str(name) not in text]:
            raise InputError(f"the chat template leaves out the tool {unseen[0]}; {_USE_TOOLS}")
        tools = self._broken_up(conversation.tools)
        messages = list(map(_marked, self._broken_up(conversation.messages), range(len(conversation.messages))))
        marked = self._render(messages, tools)
        if _MARKS.sub("", marked) != text:
            raise InputError("cannot tell which text is the assistant's: the chat template rewrites the messages")
        for number, message in enumerate(conversation.messages):
            if message["role"] == "system" and message["content"].strip() and _mark(number) not in marked:
                return self._masked(self._system_prompt_moved(conversation))
        return self._tokenized(text, list(self._turns(conversation.trained, messages, tools, marked)))

    def _system_prompt_moved(self, conversation: Conversation) -> Conversation:
        """Mistral's template shows it only while the user speaks last, at the start of that message. So it goes there,
        provided that this gives the very prompt that the model will get when it is asked for the last answer."""
        (system, *rest), tools = conversation.messages, conversation.tools
        questions = [number for number, message in enumerate(rest) if message["role"] == "user"]
        if system["role"] == "system" and questions:
            last = questions[-1]
            rest[last] = rest[last] | {"content": f"{system['content']}\n\n{rest[last]['content']}"}
            prompt = self._render(conversation.messages[: last + 2], tools, add_generation_prompt=True)
            if self._render(rest[: last + 1], tools, add_generation_prompt=True) == prompt:
                return conversation._replace(messages=rest, trained=[number - 1 for number in conversation.trained])
        raise InputError(
            "the chat template leaves out the system prompt; put it in a user's message, or set data.chat_template"
        )

    def _turns(self, trained: Sequence[int], messages: Sequence[Fields], tools: Any, marked: str) -> Iterator[_Turn]:
        """`marked` is the rendering of these marked `messages` and `tools`."""
        marks = [match.start() for match in _MARKS.finditer(marked)]
        for number in trained:
            unsure = f"cannot tell which text is message {number + 1}: the chat template"
            before, own = _mark(number - 1), _mark(number)
            if marked.count(before) != 1:
                raise InputError(f"{unsure} drops or repeats the message before it")
            start = marked.index(before)
            prompt = self._render(messages[:number], tools, add_generation_prompt=True)
            prompt = prompt[prompt.find(before) :]
            header = prompt if marked.startswith(prompt, start) else _OPENED_REASONING.sub("", prompt)
            if not (header.startswith(before) and marked.startswith(header, start)):
                raise InputError(f"{unsure} does not put it after its generation prompt")
            start += len(header)

            calls = messages[number].get("tool_calls", [])
            said = marked.find(own, start) + 1 or (start if calls else 0)  # many show either the text or the calls
            stop = self._stops.search(marked, said) if said else None
            if not stop or set(_MESSAGE_MARKS.findall(marked, start, stop.start())) - {own}:
                raise InputError(f"{unsure} drops it, or does not close it with a stop token")
            if unseen := [name for name in map(function_name, calls) if str(name) not in marked[start : stop.end()]]:
                name = str(unseen[0]).removesuffix(_BREAK)
                raise InputError(f"the chat template leaves out the call to {name}; {_USE_TOOLS}")
            yield _Turn(*(place - bisect.bisect_left(marks, place) for place in (start, *stop.span())))

    def _tokenized(self, text: str, turns: Sequence[_Turn]) -> Masked:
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
        return Masked(ids, trains, len(text))

    def _render(self, messages: Sequence[Fields], tools: Any, add_generation_prompt: bool = False) -> str:
        return render_chat(self._tokenizer, messages, tools, add_generation_prompt, now=TRAINING_DATE)

    def _broken_up(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._broken_up, value))
        if isinstance(value, dict):
            return {self._broken_up(name): self._broken_up(item) for name, item in value.items()}
        return self._stops.sub(lambda stop: _BREAK.join(stop[0]), value) if isinstance(value, str) else value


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
