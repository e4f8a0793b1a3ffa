"""What a conversation holds and its rendering lacks.

The conversation is rendered once more, with a numbered mark on each side of every piece of its text. The marks are
ASCII, so they survive whatever escaping a template applies.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jaxlm.config.sections import REASONING_FIELDS
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.messages import Fields, function_name

Kind = Literal["text", "reasoning", "call", "early call", "tool", "document"]

_TAGS = re.compile(r"(<[^<>\s]+>|\[/?THINK\])")  # templates cut text at these, so they stay outside the marks
_MARKS = re.compile(r"@~(\d{1,9})~@")
_OTHER_TEMPLATE = "use a template that shows all, such as --data.chat_template chatml or plain"
_WORDS: dict[Kind, tuple[str, str]] = {
    "text": ("leaves out text of message {}", _OTHER_TEMPLATE),
    "reasoning": ("leaves out the reasoning of message {}", "use --data.keep_reasoning true"),
    "call": ("leaves out a call of message {}, or its arguments", _OTHER_TEMPLATE),
    "early call": ("shows a tool only after message {} calls it", _OTHER_TEMPLATE),
    "tool": ("leaves out a tool, or its description", _OTHER_TEMPLATE),
    "document": ("leaves out the documents", "put them in a message"),
}


class Loss(NamedTuple):
    kind: Kind
    message: int = -1  # counted from 0


class MarkedText(str):
    """Equal to its text without marks, for templates that find a message by comparing, as Mistral's does."""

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


def find_losses(conversation: Conversation, render: Callable[[Conversation], str]) -> list[Loss]:
    probe = _Probe()
    marked = conversation._replace(
        tools=conversation.tools and list(map(probe.tool, conversation.tools)),
        messages=[probe.message(message, number) for number, message in enumerate(conversation.messages)],
        variables=probe.variables(conversation.variables),
    )
    return list(dict.fromkeys(probe.losses(render(marked), conversation.trained)))


def describe(losses: Sequence[Loss], first_number: int, keeps_reasoning: bool) -> str:
    """The first loss of each kind, and how to train on what was lost."""
    firsts = dict(reversed(losses))
    causes = [_WORDS[kind][0].format(firsts[kind] + first_number) for kind in _WORDS if kind in firsts]
    fixes = {_OTHER_TEMPLATE if keeps_reasoning and kind == "reasoning" else _WORDS[kind][1] for kind in firsts}
    return f"the chat template {' and '.join(causes)}; to train on all of it, {', and '.join(sorted(fixes))}"


class _Probe:
    def __init__(self) -> None:
        self._pieces: list[tuple[Loss, str]] = []  # piece N stands between the marks 2N and 2N + 1
        self._tools: dict[str, int] = {}  # by name, the piece that is the name
        self._calls: list[tuple[int, str, int]] = []  # the message, the tool's name, and the piece that is the name

    def message(self, message: Fields, number: int) -> Fields:
        content, reasoning = message["content"], Loss("reasoning", number)
        thought, end, answer = content.rpartition("</think>") if message["role"] == "assistant" else ("", "", content)
        text = self._marked(thought, reasoning) + end + self._marked(answer, Loss("text", number))
        changes: Fields = {"content": MarkedText(text, content)}
        # Servers return the same reasoning under two names, and one is enough.
        thoughts = {name: message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)}
        marked = {thought: self._marked(thought, reasoning) for thought in dict.fromkeys(thoughts.values())}
        changes |= {name: marked[thought] for name, thought in thoughts.items()}
        if "tool_calls" in message:
            changes["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return message | changes

    def tool(self, tool: Fields) -> Fields:
        self._tools[str(function_name(tool))] = len(self._pieces)
        function = tool.get("function", tool)
        marked = {
            name: self._marked(function[name], Loss("tool")) for name in ("name", "description") if name in function
        }
        return tool | {"function": function | marked} if "function" in tool else tool | marked

    def variables(self, variables: Fields) -> Fields:
        if not isinstance(documents := variables.get("documents"), list):
            return variables
        return variables | {"documents": [self._marked(document, Loss("document")) for document in documents]}

    def losses(self, text: str, trained: Sequence[int]) -> Iterator[Loss]:
        places = {int(match[1]): match for match in reversed(list(_MARKS.finditer(text)))}  # the first of each
        for index, (loss, piece) in enumerate(self._pieces):
            start, end = places.get(2 * index), places.get(2 * index + 1)
            # Escaping only lengthens a piece, and white space may change.
            shown = text[start.end() : end.start()] if start and end else ""
            if len(shown) < len(piece) and len("".join(shown.split())) < len("".join(piece.split())):
                yield loss
        for number, name, index in self._calls:
            call, tool = places.get(2 * index), places.get(2 * self._tools.get(name, -1))
            if call and tool and call.start() < tool.start() and number in trained:
                yield Loss("early call", number)

    def _call(self, call: Fields, number: int) -> Fields:
        name, arguments, loss = call["function"]["name"], call["function"]["arguments"], Loss("call", number)
        self._calls.append((number, name, len(self._pieces)))
        name = self._marked(name, loss)
        arguments = {self._marked(key, loss): self._marked(value, loss) for key, value in arguments.items()}
        return call | {"function": {"name": name, "arguments": arguments}}

    def _marked(self, value: Any, loss: Loss) -> Any:
        """White space at either end stays outside the marks, since a template may trim it."""
        if isinstance(value, dict):
            return {name: self._marked(item, loss) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        parts = _TAGS.split(value)
        for place in range(0, len(parts), 2):
            if piece := parts[place].strip():
                mark = 2 * len(self._pieces)
                parts[place] = parts[place].replace(piece, f"@~{mark}~@{piece}@~{mark + 1}~@", 1)
                self._pieces.append((loss, piece))
        return MarkedText("".join(parts), value)
