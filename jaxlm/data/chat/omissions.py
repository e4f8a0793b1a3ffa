"""Finding what a chat template leaves out of a conversation, such as earlier reasoning or a tool's description."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jaxlm.config.columns import REASONING_FIELDS
from jaxlm.data.chat.conversation import Conversation, Fields, function_name

_OmissionKind = Literal["text", "reasoning", "channel", "call", "early call", "tool", "document"]

# Templates cut text at these, or remove them, so they stay outside the markers.
_TAGS = re.compile(r"(<[^<>\s]+>|\[/?THINK\]|/(?:think|no_think|system_override)\b)")
_PIECE_MARKS = re.compile(r"@~(\d{1,9})~@")
_OTHER_TEMPLATE = "use a template that renders everything, such as --data.chat_template chatml or plain"
_CAUSES_AND_FIXES: dict[_OmissionKind, tuple[str, str]] = {
    "text": ("leaves out text of message {}", _OTHER_TEMPLATE),
    "reasoning": ("leaves out the reasoning of message {}", "use --data.keep_reasoning true"),
    "channel": ("leaves out the reasoning of message {}", "end a row at each such message, and set its only_last"),
    "call": ("leaves out a call of message {}, or its arguments", _OTHER_TEMPLATE),
    "early call": ("lists a tool only after message {} calls it", _OTHER_TEMPLATE),
    "tool": ("leaves out a tool, or its description", _OTHER_TEMPLATE),
    "document": ("leaves out the documents", "put them in a message"),
}


class MarkedText(str):
    """Equals its text without markers, for templates that find a message by comparison, as Mistral's does."""

    __slots__ = ("_original",)
    _original: str

    def __new__(cls, text: str, original: str) -> "MarkedText":
        marked = super().__new__(cls, text)
        marked._original = getattr(original, "_original", original)
        return marked

    def __eq__(self, other: object) -> bool:
        return self._original == getattr(other, "_original", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._original)


class Omission(NamedTuple):
    kind: _OmissionKind
    message: int = -1  # counted from 0


def is_fully_rendered(conversation: Conversation, marked: str) -> bool:
    """Whether the conversation is only text, and all of it is rendered. Most are, and need no search for omissions."""
    if conversation.tools or conversation.variables:
        return False
    return all(
        message.keys().isdisjoint(["tool_calls", *REASONING_FIELDS]) and message["content"].strip() in marked
        for message in conversation.messages
    )


def describe_omissions(omissions: Sequence[Omission], first_number: int, keeps_reasoning: bool) -> str:
    """A message that names the first omission of each kind, and its fix."""
    firsts = dict(reversed(omissions))
    causes, fixes = [], set()
    for kind, (cause, fix) in _CAUSES_AND_FIXES.items():
        if kind in firsts:
            causes.append(cause.format(firsts[kind] + first_number))
            fixes.add(_OTHER_TEMPLATE if keeps_reasoning and kind == "reasoning" else fix)
    return f"the chat template {' and '.join(causes)}; to train on all of it, {', and '.join(sorted(fixes))}"


class OmissionFinder:
    """Renders once more, with numbered markers around every piece of text. They are ASCII, to survive any escaping."""

    def __init__(self) -> None:
        self._pieces: list[tuple[Omission, str]] = []  # piece N stands between the markers 2N and 2N + 1
        self._tools: dict[str, int] = {}  # by name, the piece that is the name
        self._calls: list[tuple[int, str, int]] = []  # the message, the tool's name, and the piece that is the name

    def find(self, conversation: Conversation, render: Callable[[Conversation], str]) -> list[Omission]:
        tools, variables = conversation.tools and list(map(self._tool, conversation.tools)), conversation.variables
        messages = [self._message(message, number) for number, message in enumerate(conversation.messages)]
        if isinstance(documents := variables.get("documents"), list):
            variables = variables | {"documents": [self._marked(each, Omission("document")) for each in documents]}
        text = render(conversation._replace(tools=tools, messages=messages, variables=variables))
        return list(dict.fromkeys(self._omissions(text, conversation.trained)))

    def _message(self, message: Fields, number: int) -> Fields:
        content, reasoning = message["content"], Omission("reasoning", number)
        thought, end, answer = content.rpartition("</think>") if message["role"] == "assistant" else ("", "", content)
        text = self._marked(thought, reasoning) + end + self._marked(answer, Omission("text", number))
        changes: Fields = {"content": MarkedText(text, content)}
        # Servers return the same reasoning under two names, and one is enough.
        thoughts = {name: message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)}
        marked = {thought: self._marked(thought, reasoning) for thought in dict.fromkeys(thoughts.values())}
        changes |= {name: marked[thought] for name, thought in thoughts.items()}
        if "tool_calls" in message:
            changes["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return message | changes

    def _tool(self, tool: Fields) -> Fields:
        self._tools[str(function_name(tool))] = len(self._pieces)
        function = tool.get("function", tool)
        marked = {
            name: self._marked(function[name], Omission("tool")) for name in ("name", "description") if name in function
        }
        return tool | {"function": function | marked} if "function" in tool else tool | marked

    def _omissions(self, text: str, trained: Sequence[int]) -> Iterator[Omission]:
        places = {int(match[1]): match for match in reversed(list(_PIECE_MARKS.finditer(text)))}  # the first of each
        for index, (omission, piece) in enumerate(self._pieces):
            start, end = places.get(2 * index), places.get(2 * index + 1)
            # Escaping only lengthens a piece, and white space may change.
            shown = text[start.end() : end.start()] if start and end else ""
            if len(shown) < len(piece) and len("".join(shown.split())) < len("".join(piece.split())):
                yield omission
        for number, name, index in self._calls:
            call, tool = places.get(2 * index), places.get(2 * self._tools.get(name, -1))
            if call and tool and call.start() < tool.start() and number in trained:
                yield Omission("early call", number)

    def _call(self, call: Fields, number: int) -> Fields:
        name, arguments, omission = call["function"]["name"], call["function"]["arguments"], Omission("call", number)
        self._calls.append((number, name, len(self._pieces)))
        name = self._marked(name, omission)
        arguments = {self._marked(key, omission): self._marked(value, omission) for key, value in arguments.items()}
        return call | {"function": {"name": name, "arguments": arguments}}

    def _marked(self, value: Any, omission: Omission) -> Any:
        """White space at either end stays outside the markers, since a template may trim it."""
        if isinstance(value, dict):
            return {name: self._marked(item, omission) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        parts = _TAGS.split(value)
        for place in range(0, len(parts), 2):
            if piece := parts[place].strip():
                mark = 2 * len(self._pieces)
                parts[place] = parts[place].replace(piece, f"@~{mark}~@{piece}@~{mark + 1}~@", 1)
                self._pieces.append((omission, piece))
        return MarkedText("".join(parts), value)
