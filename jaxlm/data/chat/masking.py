"""The loss mask of a conversation: which of its rendered tokens the assistant wrote.

A template need not mark the assistant's text, and may rewrite earlier turns. So the conversation is rendered a second
time, with a marker at the end of each message. An assistant turn starts where the generation prompt after the previous
marker ends, and runs to the next stop token. Each step is checked against the real rendering, and a conversation
whose mask is not certain is a bad row.
"""

import bisect
import datetime
import functools
import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.config.columns import REASONING_FIELDS
from jaxlm.config.sections import READER_VERSION
from jaxlm.data.chat.conversation import TOO_DEEP, Conversation, Fields, from_json, function_name, to_message
from jaxlm.data.chat.omissions import MarkedText, Omission, OmissionFinder, describe_omissions, is_fully_rendered
from jaxlm.data.chat.templates import TemplateTimeout, has_reasoning_channel, render_chat
from jaxlm.data.records import NOT_UTF8, BadRow, text_problem
from jaxlm.data.tokenizer import JsonTokenizer
from jaxlm.errors import InputError

TRAINING_DATE = datetime.datetime(2025, 1, 1)  # for templates that print the date, so a run is the same on any day

# The markers are unassigned code points. `_BREAK` breaks up a stop token that appears in the data, and tells a called
# function's name from a mention of it. `_HIDDEN` hides `</think>` from the template.
_BREAK, _FIRST_MARK, _HIDDEN = "\U000a0000", 0xA0001, "\U000e0080"
_MARKS = re.compile("[\U000a0000-\U000dffff]")
_MESSAGE_MARKS = re.compile("[\U000a0001-\U000dffff]")
# A generation prompt may open the reasoning, which the template drops from finished turns.
_OPENED_REASONING = re.compile(r"(</?\w+>\s*)+\Z")
_TOOL_RESULT_END = "</tool_response>"
_WRAPPED_TWICE = re.compile(r"<tool_response>\s*<tool_response>")
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.S)
_INLINE_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)
_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")  # as Mistral's template demands
_USE_TOOLS = "set data.chat_template to a template that supports tools, such as chatml or plain"


class Masked(NamedTuple):
    ids: np.ndarray
    has_loss: np.ndarray  # bool: whether the token is a target
    characters: int
    omitted: str  # a message on what the template left out of the conversation, or empty


class _Turn(NamedTuple):
    """The offsets of an assistant turn in the rendered text."""

    start: int
    last_token: int
    end: int
    stops: bool  # whether the last token is a stop token. If not, the model never writes it, so it has no loss


class Masker:
    """Renders and tokenizes a conversation, and finds its loss mask."""

    def __init__(self, tokenizer: JsonTokenizer, keeps_reasoning: bool = False) -> None:
        self._tokenizer, self._keeps_reasoning = tokenizer, keeps_reasoning
        stops = [text for index, text in tokenizer.added_tokens.items() if index in tokenizer.stop_ids]
        self._stops = re.compile(f"({'|'.join(map(re.escape, stops))})")

    @functools.cached_property
    def _special_token(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokenizer.added_tokens.values(), key=len, reverse=True)
        return re.compile(rf"\s*({'|'.join(map(re.escape, longest_first))})")

    @functools.cached_property
    def _has_reasoning_channel(self) -> bool:
        return has_reasoning_channel(self._tokenizer)

    def __call__(self, conversation: Conversation) -> Masked | BadRow:
        try:
            try:
                return self._masked(conversation, len(conversation.messages))
            except InputError:
                if conversation.version == 1 or (strict := _in_strictest_form(conversation)) == conversation:
                    raise
                return self._masked(strict, len(conversation.messages))
        except TemplateTimeout as error:
            raise TemplateTimeout(f"{conversation.location}: {error}") from None
        except InputError as error:
            return BadRow(conversation.location, str(error))
        except RecursionError:
            return BadRow(conversation.location, TOO_DEEP)

    def _masked(self, conversation: Conversation, given: int) -> Masked:
        """`given` is the number of messages in the row. Rewriting may have merged the first ones into others."""
        text, is_version_1 = self._render(conversation), conversation.version == 1
        if text_problem(text) == NOT_UTF8:
            raise InputError(NOT_UTF8)
        is_wrapped_twice = not is_version_1 and _WRAPPED_TWICE.search(text)
        if is_wrapped_twice and (bare := _with_results_unwrapped(conversation)) != conversation:
            return self._masked(bare, given)
        if unseen := [name for name in map(function_name, conversation.tools or []) if str(name) not in text]:
            raise InputError(f"the chat template leaves out the tool {unseen[0]}; {_USE_TOOLS}")
        with_marks = self._with_marks(conversation)
        marked = self._render(with_marks)
        # SmolLM3's template cuts switches such as /no_think out of the system prompt, and then trims or replaces it.
        edits_system = not is_version_1 and _MARKS.sub("", marked) != text
        if edits_system:
            with_marks = self._with_marks(conversation, marks_system=False)
            marked = self._render(with_marks)
        if _MARKS.sub("", marked) != text:
            raise InputError("cannot find the assistant's text: the chat template rewrites the messages")
        for number, message in enumerate(conversation.messages):
            is_marked_system = message["role"] == "system" and message["content"].strip() and not edits_system
            if is_marked_system and _mark(number) not in marked:
                return self._masked(self._system_prompt_moved(conversation), given)

        may_omit = not (is_version_1 or is_fully_rendered(with_marks, marked))
        omissions = OmissionFinder().find(conversation, self._render) if may_omit else []
        if omissions and self._has_reasoning_channel:  # `<think>` tags would teach the model another format
            lost = [number for kind, number in omissions if kind == "reasoning" and number in conversation.trained]
            omissions = [each for each in omissions if each.kind != "reasoning"]
            omissions += [Omission("channel", number) for number in lost]
        if self._keeps_reasoning:
            moved = _with_reasoning_inline(conversation, {number for kind, number in omissions if kind == "reasoning"})
            if moved != conversation:
                return self._masked(moved, given)
        ids, has_loss = self._tokenized(text, list(self._turns(with_marks, marked)))
        first_number = given - len(conversation.messages) + 1
        omitted = describe_omissions(omissions, first_number, self._keeps_reasoning) if omissions else ""
        return Masked(ids, has_loss, len(text), omitted)

    def _with_marks(self, conversation: Conversation, marks_system: bool = True) -> Conversation:
        messages = [
            _marked(message, number) if marks_system or message["role"] != "system" else message
            for number, message in enumerate(self._escape_stops(conversation.messages))
        ]
        if conversation.version > 1:
            for message, original in zip(messages, conversation.messages, strict=True):
                message["content"] = MarkedText(message["content"], original["content"])
        tools, variables = self._escape_stops(conversation.tools), self._escape_stops(conversation.variables)
        return conversation._replace(messages=messages, tools=tools, variables=variables)

    def _system_prompt_moved(self, conversation: Conversation) -> Conversation:
        """Moves the system prompt to the start of the last user message, if that gives the same prompt at inference.

        Mistral's template renders the system prompt there, and only when the user's message is the last.
        """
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
            "the chat template leaves out the system prompt; put it in a user message, or set data.chat_template"
        )

    def _turns(self, conversation: Conversation, marked: str) -> Iterator[_Turn]:
        """`marked` is the rendering of this conversation, which has the markers."""
        markers = [match.start() for match in _MARKS.finditer(marked)]
        for number in conversation.trained:
            not_found = f"cannot find the text of message {number + 1}: the chat template"
            before, own = _mark(number - 1), _mark(number)
            if marked.count(before) != 1:
                raise InputError(f"{not_found} drops or repeats the message before it")
            start = marked.index(before)
            prompt = self._prompt(conversation, number)
            prompt = prompt[prompt.find(before) :]
            header = prompt if marked.startswith(prompt, start) else _OPENED_REASONING.sub("", prompt)
            if not (header.startswith(before) and marked.startswith(header, start)):
                raise InputError(f"{not_found} does not put it after its generation prompt")
            start += len(header)

            calls = conversation.messages[number].get("tool_calls", [])
            text_end = marked.find(own, start) + 1 or (start if calls else 0)  # many show either the text or the calls
            stop = self._stops.search(marked, text_end) if text_end else None
            last = _span_in_turn(stop, marked, start, own)
            stops, is_history = last is not None, number + 1 < len(conversation.messages)
            if not stops and is_history and text_end and not calls and conversation.version > 1:
                # gpt-oss stops with <|return|>, which its template replaces with <|end|> in earlier turns.
                last = _span_in_turn(self._special_token.match(marked, text_end), marked, start, own)
            if not last:
                raise InputError(f"{not_found} drops it, or does not close it with a stop token")
            if unseen := [name for name in map(function_name, calls) if str(name) not in marked[start : last[1]]]:
                name = str(unseen[0]).removesuffix(_BREAK)
                raise InputError(f"the chat template leaves out the call to {name}; {_USE_TOOLS}")
            start, last_token, end = (offset - bisect.bisect_left(markers, offset) for offset in (start, *last))
            yield _Turn(start, last_token, end, stops)

    def _tokenized(self, text: str, turns: Sequence[_Turn]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the loss mask. It needs no offsets, since tokenizing restarts at a special token."""
        origins = [0, *(turn.last_token for turn in turns)]
        parts = [
            text[origin:end] for origin, turn in zip(origins, turns, strict=False) for end in (turn.start, turn.end)
        ]
        ids, *encoded = self._tokenizer.encode_rendered([text, *parts])
        has_loss, origin = np.zeros(len(ids), bool), 0
        for turn, prompt, whole in zip(turns, encoded[::2], encoded[1::2], strict=True):
            end, endings = origin + len(whole), self._tokenizer.stop_ids if turn.stops else self._tokenizer.added_tokens
            if whole[-1] not in endings or not np.array_equal(whole, ids[origin:end]):
                raise InputError("cannot find the assistant's tokens: the tokenizer splits the stop token")
            # A token that joins the header's last space to the answer's first word is the assistant's.
            shared = min(len(prompt), len(whole) - 1)
            differences = (prompt[:shared] != whole[:shared]).nonzero()[0]
            given = differences[0] if len(differences) else shared
            has_loss[origin + given : end if turn.stops else end - 1], origin = True, end - 1
        return ids, has_loss

    def _prompt(self, conversation: Conversation, number: int) -> str:
        """The prompt from which the model would generate this message."""
        return self._render(conversation._replace(messages=conversation.messages[:number]), add_generation_prompt=True)

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        messages, tools, variables = conversation.messages, conversation.tools, conversation.variables
        try:
            text = render_chat(self._tokenizer, messages, tools, add_generation_prompt, TRAINING_DATE, variables)
        except InputError as error:
            raise type(error)(f"{error} (--data.chat_template chatml or plain accepts any conversation)") from None
        return text.replace(_HIDDEN, "") if self._keeps_reasoning else text

    def _escape_stops(self, value: Any) -> Any:
        """Copies the value, with `_BREAK` inside any stop token that its text contains."""
        if isinstance(value, list):
            return list(map(self._escape_stops, value))
        if isinstance(value, dict):
            return {self._escape_stops(name): self._escape_stops(item) for name, item in value.items()}
        return self._stops.sub(lambda stop: _BREAK.join(stop[0]), value) if isinstance(value, str) else value


def _span_in_turn(token: re.Match[str] | None, marked: str, start: int, own: str) -> tuple[int, int] | None:
    """The token's offsets, unless another message comes between it and the `start` of the turn marked `own`."""
    return token.span(1) if token and set(_MESSAGE_MARKS.findall(marked, start, token.start())) <= {own} else None


def _mark(number: int) -> str:
    return chr(_FIRST_MARK + number)


def _marked(message: Fields, number: int) -> Fields:
    """Adds the marker to a copy of a message. It goes before any trailing white space, which a template may trim."""
    content = message["content"]
    for call in message.get("tool_calls", []):
        call["function"]["name"] += _BREAK
    end = len(content.rstrip())
    # A template may lay out a turn differently when it says nothing, or nothing but its reasoning before a call.
    only_reasons = "tool_calls" in message and content[:end].endswith("</think>")
    if message["role"] == "assistant" and (not end or only_reasons):
        return message
    if content[:end].endswith(_TOOL_RESULT_END):  # Qwen3's template recognizes a tool result by this ending
        end -= len(_TOOL_RESULT_END)
    return message | {"content": content[:end] + _mark(number) + content[end:]}


# Rewriting a conversation that the template refuses, or does not render in full


def _in_strictest_form(conversation: Conversation) -> Conversation:
    """Merges the system messages, wraps the tools as OpenAI does, and moves all calls to `tool_calls`, with ids."""
    messages = list(map(_with_calls_parsed, conversation.messages))
    while [message["role"] for message in messages[:2]] == ["system", "system"]:
        messages[:2] = [messages[0] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
    merged = len(conversation.messages) - len(messages)
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in conversation.tools or []
    ]
    return conversation._replace(
        messages=_with_call_ids(messages),
        tools=tools or None,
        trained=[number - merged for number in conversation.trained],
    )


def _with_results_unwrapped(conversation: Conversation) -> Conversation:
    """Removes the `<tool_response>` tags of Hermes data, because Qwen's templates add their own."""

    def unwrapped(message: Fields) -> Fields:
        match = message["role"] == "tool" and _WRAPPED_RESULT.fullmatch(message["content"])
        return message | {"content": match[1].strip()} if match else message

    return conversation._replace(messages=list(map(unwrapped, conversation.messages)))


def _with_reasoning_inline(conversation: Conversation, numbers: Collection[int]) -> Conversation:
    """Moves the reasoning of these messages to the start of their content, where the template cannot drop it."""

    def moved(message: Fields) -> Fields:
        thoughts = {name: message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)}
        rest = {name: value for name, value in message.items() if name not in thoughts}
        content = message["content"]
        if thought := "\n\n".join(dict.fromkeys(filter(None, thoughts.values()))):
            content = f"<think>\n{thought.strip()}\n</think>\n\n{content}"
        return rest | {"content": content.replace("</think>", f"<{_HIDDEN}/think>")}

    messages = [moved(each) if number in numbers else each for number, each in enumerate(conversation.messages)]
    return conversation._replace(messages=messages)


def _with_calls_parsed(message: Fields) -> Fields:
    """Moves `<tool_call>` text to `tool_calls`. A call that is not JSON stays in the text."""
    if message["role"] != "assistant" or "tool_calls" in message or "</tool_call>" not in message["content"]:
        return message
    try:
        calls = [from_json(call, "a call") for call in _INLINE_CALL.findall(message["content"])]
        parsed = to_message({"role": "assistant", "tool_calls": calls}, "", {}, READER_VERSION)["tool_calls"]
    except InputError:
        return message
    return message | {"content": _INLINE_CALL.sub("", message["content"]).strip(), "tool_calls": parsed}


def _with_call_ids(messages: list[Fields]) -> list[Fields]:
    """A result without an id answers the next call. New ids look random, but are the same in every run."""
    changed, ids, waiting = [], dict[str, str](), list[str]()
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = [_call_id(call, f"{number}.{index}") for index, call in enumerate(message["tool_calls"])]
            pairs = list(zip(message["tool_calls"], waiting, strict=True))
            ids = {str(call["id"]): new for call, new in pairs if "id" in call}
            message = message | {"tool_calls": [call | {"id": new} for call, new in pairs]}
        elif message["role"] == "tool" and waiting:
            answered = ids.get(str(message.get("tool_call_id")), waiting[0])
            waiting = [each for each in waiting if each != answered] or [answered]
            message = message | {"tool_call_id": answered}
        changed.append(message)
    return changed


def _call_id(call: Fields, place: str) -> str:
    if isinstance(given := call.get("id"), str) and _CALL_ID.fullmatch(given):
        return given
    return hashlib.sha256(f"{place}{call!a}".encode()).hexdigest()[:9]
