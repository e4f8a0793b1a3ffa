"""The same conversation in another form, for a template that refuses it or loses a part of it as it is given."""

import hashlib
import re
from collections.abc import Collection

from jaxlm.config.sections import REASONING_FIELDS
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.dialects import standard_message
from jaxlm.data.chat.messages import Fields, from_json, to_message
from jaxlm.errors import InputError

HIDDEN = "\U000e0080"  # unassigned. It hides `</think>` from the template, and is removed from the rendering
_INLINE_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.S)
_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")  # as Mistral's template demands


def in_strictest_form(conversation: Conversation) -> Conversation:
    """With one system message, tools wrapped as OpenAI's are, and all calls in `tool_calls`, each with an id."""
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


def with_results_unwrapped(conversation: Conversation) -> Conversation:
    """Hermes data has the `<tool_response>` tags that Qwen's templates add."""

    def unwrapped(message: Fields) -> Fields:
        match = message["role"] == "tool" and _WRAPPED_RESULT.fullmatch(message["content"])
        return message | {"content": match[1].strip()} if match else message

    return conversation._replace(messages=list(map(unwrapped, conversation.messages)))


def with_reasoning_inline(conversation: Conversation, numbers: Collection[int]) -> Conversation:
    """The reasoning of these messages at the start of their text, where the template cannot tell it from the rest."""

    def moved(message: Fields) -> Fields:
        thoughts = {name: message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)}
        rest = {name: value for name, value in message.items() if name not in thoughts}
        content = message["content"]
        if thought := "\n\n".join(dict.fromkeys(filter(None, thoughts.values()))):
            content = f"<think>\n{thought.strip()}\n</think>\n\n{content}"
        return rest | {"content": content.replace("</think>", f"<{HIDDEN}/think>")}

    messages = [moved(each) if number in numbers else each for number, each in enumerate(conversation.messages)]
    return conversation._replace(messages=messages)


def _with_calls_parsed(message: Fields) -> Fields:
    """A call that is not JSON stays in the text."""
    if message["role"] != "assistant" or "tool_calls" in message or "</tool_call>" not in message["content"]:
        return message
    try:
        calls = [from_json(call, "a call") for call in _INLINE_CALL.findall(message["content"])]
        parsed = to_message(standard_message({"role": "assistant", "tool_calls": calls}, ""), "")["tool_calls"]
    except InputError:
        return message
    return message | {"content": _INLINE_CALL.sub("", message["content"]).strip(), "tool_calls": parsed}


def _with_call_ids(messages: list[Fields]) -> list[Fields]:
    """A result that names no call answers the next. New ids differ as real ones do, but are the same in every run."""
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
