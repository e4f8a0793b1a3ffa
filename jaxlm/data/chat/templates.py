"""Chat templates: choosing one, and rendering a conversation with it exactly as `transformers` does.

A template is a program from the internet, so it runs in Jinja's sandbox, with limits on its time and memory.
"""

import contextvars
import datetime
import functools
import json
import logging
import operator
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from jaxlm.config.sections import READER_VERSION
from jaxlm.data.model_folder import ModelFolder
from jaxlm.data.new_tokens import as_flag, missing_tokens
from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer
from jaxlm.data.tokenizer_files import GENERATION_FILE, SETTINGS_FILE, TEMPLATE_FILES, settings_file, template_setting
from jaxlm.errors import InputError

log = logging.getLogger(__name__)

Message = Mapping[str, Any]

MAX_SECONDS = 2.0  # of CPU time, for one rendering
MAX_CHARACTERS = 2**28  # that one rendering stores, passes on and writes

_BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.jinja"))}
_NAME_ONE = f"set data.chat_template to {', '.join(_BUILT_IN)}, a .jinja file, or a chat model's folder or Hub id"
_QUESTION, _ANSWER = {"role": "user", "content": "A question?"}, "The answer."
# What special tokens look like: <|im_end|>, <end_of_turn> and [/INST]. Tags such as <think> are often plain text.
_TOKEN = re.compile(r"<[|\uff5c][^\s<>]+>|<[^\s<>]+\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_ITEM = 64  # the characters that one item of a list counts as
# Filters and methods whose result may be as large as the product of their operands.
_MULTIPLYING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "join", "batch", "slice")
_HUGE_WIDTH = re.compile(r"[%:][^\w%}]*\d{9}")  # in a format string


class TemplateTimeout(InputError):
    """This is never a bad row, because the rows that are skipped must not depend on the machine's speed."""


def for_chat(tokenizer: Tokenizer, template_name: str | None, version: int = READER_VERSION) -> JsonTokenizer:
    """Returns `tokenizer` with the named template or its own. The tokens that end an answer and a call become stops."""
    tokenizer = tokenizer.as_json
    if template_name:
        try:
            tokenizer = _amended(tokenizer, SETTINGS_FILE, {"chat_template": _template_named(template_name)})
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"cannot read data.chat_template {template_name}: {cause}") from None
        except (KeyError, TypeError):
            raise InputError(f"chat_template in {template_name}/{SETTINGS_FILE} is malformed; {_NAME_ONE}") from None
    if not tokenizer.chat_template:
        raise InputError(f"conversations need a chat template, and the model has none; {_NAME_ONE}")
    stops = list(dict.fromkeys([*tokenizer.stop_ids, _end_of_turn(tokenizer)]))
    if template_name and (advice := _advice_to_add_tokens(tokenizer)):
        log.warning(f"the chat template's markers are not all tokens, so some are read as plain text; {advice}")
    if version > 1 and set(stops).isdisjoint(closing := _tokens_after_call(tokenizer)):
        stops += closing[-1:]
    if tuple(stops) == tokenizer.stop_ids:
        return tokenizer
    return _amended(tokenizer, GENERATION_FILE, {"eos_token_id": stops})


def has_reasoning_channel(tokenizer: Tokenizer) -> bool:
    """Whether the template writes reasoning in a form of its own, as gpt-oss's does, and not in `<think>` tags."""
    thought = "A thought."
    text = _rendered_answer(tokenizer, content=_ANSWER, thinking=thought, reasoning_content=thought)
    return thought in text and "</think>" not in text


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = False,
    now: datetime.datetime | None = None,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """Applies the tokenizer's chat template. Tokenize the result with `Tokenizer.encode_rendered`."""
    for_tools = tokenizer.chat_templates.get("tool_use") if tools is not None else None
    template = for_tools or tokenizer.chat_template
    if not template:
        raise InputError("this model has no chat template; give it plain text, or use its instruction-tuned version")
    given: dict[str, Any] = {"messages": messages, "tools": tools, "documents": None}
    given["add_generation_prompt"] = add_generation_prompt
    given["strftime_now"] = (now or datetime.datetime.now()).strftime
    try:
        compiled = _compile(template)
        _budget.set(_Budget())
        return compiled.render({**given, **tokenizer.special_tokens, **(variables or {})})
    except TemplateTimeout:
        raise
    except RecursionError:
        raise InputError("the chat template failed: it recurses or nests beyond Python's recursion limit") from None
    except Exception as error:  # a template can raise anything
        raise InputError(f"the chat template failed: {str(error) or type(error).__name__}") from None


def _template_named(name: str) -> object:
    path = _BUILT_IN.get(name) or Path(name).expanduser()
    if path.is_file() or path.suffix == ".jinja":
        return path.read_text("utf-8-sig")
    if not (path.is_dir() or "/" in name):
        raise InputError(f"there is no chat template {name}; {_NAME_ONE}")
    if not (template := template_setting(ModelFolder(name, TEMPLATE_FILES))):
        raise InputError(f"{name} has no chat template; {_NAME_ONE}")
    return template


def _end_of_turn(tokenizer: JsonTokenizer) -> int:
    """The first special token that the template writes after an assistant message."""
    exchange = [_QUESTION, {"role": "assistant", "content": _ANSWER}]
    _, answer, closing = render_chat(tokenizer, exchange).partition(_ANSWER)
    if not answer:
        raise InputError(f"the chat template does not render assistant messages; {_NAME_ONE}")
    for index in tokenizer.encode_rendered([answer + closing])[0].tolist():
        if index in tokenizer.added_tokens:
            return index
    advice = _advice_to_add_tokens(tokenizer) or "end the turn with {{ eos_token }}, or with a token of data.add_tokens"
    raise InputError(
        f"the chat template ends the assistant's turn with {closing!r}, which has no special token of this tokenizer, "
        f"so the model could never stop; use --data.chat_template plain, or {advice}"
    )


def _advice_to_add_tokens(tokenizer: JsonTokenizer) -> str | None:
    """If the template writes tokens that the tokenizer lacks. The flag has them all, to replace an incomplete one."""
    system, answer = {"role": "system", "content": "A rule."}, {"role": "assistant", "content": _ANSWER}
    text = _rendered_or_empty(tokenizer, [_QUESTION, answer]) + _rendered_or_empty(tokenizer, [system, _QUESTION])
    tokens = [token for token in dict.fromkeys(_TOKEN.findall(text)) if token not in tokenizer.special_tokens.values()]
    return f"train with {as_flag(tokens)}" if missing_tokens(tokenizer, tokens) else None


def _tokens_after_call(tokenizer: JsonTokenizer) -> list[int]:
    """The special tokens that the template writes after a call's arguments, such as gpt-oss's `<|call|>`."""
    call = {"type": "function", "function": {"name": "answer", "arguments": {"text": _ANSWER}}}
    closing = _rendered_answer(tokenizer, content="", tool_calls=[call]).partition(_ANSWER)[2]
    return [index for index in tokenizer.encode_rendered([closing])[0].tolist() if index in tokenizer.added_tokens]


def _rendered_answer(tokenizer: Tokenizer, **fields: Any) -> str:
    """A question and an assistant message with these fields. It is empty if the template refuses them."""
    return _rendered_or_empty(tokenizer, [_QUESTION, {"role": "assistant", **fields}])


def _rendered_or_empty(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    try:
        return render_chat(tokenizer, messages)
    except TemplateTimeout:
        raise
    except InputError:
        return ""


def _amended(tokenizer: JsonTokenizer, file: str, changes: Mapping[str, object]) -> JsonTokenizer:
    return JsonTokenizer({**tokenizer.files, file: settings_file(json.loads(tokenizer.files[file]) | changes)})


# The sandbox


@functools.lru_cache
def _compile(source: str) -> jinja2.Template:
    """Compiles a template so that each loop iteration, and each value stored or written, is charged to the budget."""
    environment = _Sandbox()
    tree = environment.parse(source)
    for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.Pair, nodes.Output))):
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_charging(nodes.Const(None))))
        elif isinstance(node, nodes.Assign):
            node.node = _charging(node.node)
        elif isinstance(node, nodes.Pair):
            node.value = _charging(node.value, nodes.Const(True))
        elif isinstance(node, nodes.Output):
            node.nodes = list(map(_charging, node.nodes))
    tree.set_lineno(1).set_environment(environment)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for Jinja's ChainMap
    return template


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The environment of `transformers`, in which calls, filters and operators are charged before they run."""

    intercepted_binops: ClassVar = frozenset(["*", "**", "%"])  # type: ignore[misc]

    def __init__(self) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        # The optimizer would run filters at compile time, outside any budget.
        super().__init__(optimized=False, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise
        self.filters |= {"tojson": _to_json, "charged": _charged}
        for name in self.filters.keys() & {*_MULTIPLYING, "replace", "format"}:
            self.filters[name] = _charged_ahead(name, self.filters[name])

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A fast path for `message.role`. Jinja finds a key only after an attribute lookup has raised."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        if isinstance(text := getattr(method, "__self__", None), str):
            _budget.get().spend(_growth(method.__name__, text, args))
        else:
            _budget.get().charge(args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, symbol: str, left: Any, right: Any) -> Any:
        _budget.get().spend(_growth(symbol, left, [right]))
        return super().call_binop(context, symbol, left, right)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for `transformers`. Here it only renders its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Budget:
    """The time and the characters that one rendering has left."""

    def __init__(self) -> None:
        self.characters = MAX_CHARACTERS
        self._deadline, self._cpu_deadline = time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS

    def spend(self, characters: int) -> None:
        self.characters -= characters
        if self.characters < 0:
            raise jinja2.TemplateError(f"its output is over the limit of {MAX_CHARACTERS:,} characters")
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:  # the first clock is cheaper
            raise TemplateTimeout(
                f"the chat template ran for over the limit of {MAX_SECONDS:g} s on one conversation; "
                "look for a loop or a recursion that does not end"
            )

    def charge(self, value: Any, opens_dicts: bool = False) -> None:
        """Also charges a list's items. Otherwise a list that holds another twice could double at no cost."""
        self.spend(_size(value))
        if isinstance(value, list | tuple):
            for item in value:
                if opens_dicts or not isinstance(item, dict):  # most are messages, which the template did not build
                    self.charge(item, opens_dicts)
        elif opens_dicts and isinstance(value, dict):
            self.charge(list(value.values()), opens_dicts)


_budget: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


def _charging(node: nodes.Node, *options: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, "charged", list(options), [], None, None)


@jinja2.pass_context  # or Jinja would apply it to constants only once, when it compiles
def _charged(_: Any, value: Any, opens_dicts: bool = False) -> Any:
    budget = _budget.get()
    if isinstance(value, str) and len(value) <= budget.characters:  # the usual case, kept fast
        budget.characters -= len(value)
    else:
        budget.charge(value, opens_dicts)
    return value


def _charged_ahead(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter takes Jinja's state before its value

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _budget.get().spend(_growth(name, args[first], [*args[first + 1 :], *kwargs.values()]))
        return function(*args, **kwargs)

    return limited


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() ** 2 // _ITEM  # multiplying takes more than linear time
    return _ITEM * len(value) if isinstance(value, list | tuple) else 0


def _growth(name: str, subject: Any, operands: Sequence[Any]) -> int:
    """Estimates the characters that an operator, a filter or a method will add, before it runs."""
    if name in ("%", "format"):
        return MAX_CHARACTERS + 1 if isinstance(subject, str) and _HUGE_WIDTH.search(subject) else 0
    if name == "replace":
        return str(subject).count(str(operands[0])) * len(str(operands[1]))
    if name == "**":
        return (subject.bit_length() * operands[0]) ** 2 // _ITEM if isinstance(subject + operands[0], int) else 0
    if name == "*":
        repeated, times = (operands[0], subject) if isinstance(subject, int) else (subject, operands[0])
        return _size(repeated) * max(times, 0) if isinstance(repeated, Sequence) else 0
    if name in _MULTIPLYING:
        counts = (each if isinstance(each, int) else operator.length_hint(each) for each in operands)
        return max(operator.length_hint(subject), 1) * max([0, *counts])
    return 0


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
