"""Jinja as transformers sets it up for chat templates, with limits on time and size, since a template is untrusted."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from skerry.errors import SkerryError

MAX_SECONDS = 5.0
MAX_CHARACTERS = 2**25  # of the prompt, and of any value made on the way
MAX_SOURCE_CHARACTERS = 2**18
_MAX_INTEGER_BITS = 2**12
_MAX_QUEUED_CHARACTERS = 2**8
_ITEM_CHARACTERS = 32  # what a list's or mapping's item counts for, beside its own text

_DEADLINE = "the deadline"  # a context key that no template can spell as a name

# These neither print nor enlarge their input, so it need not be measured, which would make long chats quadratic.
_SELECTING_FILTERS = frozenset(
    {"length", "count", "first", "last", "default", "items", "map", "select", "reject", "selectattr", "rejectattr"}
)
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"})
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]*(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")


class TemplateFailure(SkerryError):
    """The template refused, or could not handle, the messages in the form given."""


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            _refuse(f"is longer than {MAX_SOURCE_CHARACTERS:,} characters")
        environment = _Environment()
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
            _refuse(f"is not valid Jinja ({error})")

    def render(self, context: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**context, _DEADLINE: time.monotonic() + MAX_SECONDS})
        except SkerryError:
            raise
        except Exception as error:  # a template can make Python raise anything
            raise TemplateFailure(f"The model's chat template cannot render these messages: {error}") from error


def _refuse(fault: str) -> NoReturn:
    raise SkerryError(f"The model's chat template {fault}. Use --raw to give the model a prompt without it.")


def _check_time(context: Context) -> None:
    if time.monotonic() > context[_DEADLINE]:
        _refuse(f"ran for more than {MAX_SECONDS:g} seconds")


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        _refuse(f"would make more than {MAX_CHARACTERS:,} characters from these messages")


def _measure(value: Any) -> int:
    """Roughly how long a value is when printed. A part that is shared counts each time."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict | list | tuple | set | range | MappingView):
            size += _ITEM_CHARACTERS * len(item)
            _check_size(size)
            pending.extend(item.items() if isinstance(item, dict) else item)  # type: ignore[arg-type]
        elif isinstance(item, Namespace):
            pending.append(item._Namespace__attrs)
    _check_size(size)
    return size


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses, before it runs, a filter or string method whose result would be far larger than its inputs."""
    size = _measure(subject)
    number = max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)
    texts = [argument for argument in arguments if isinstance(argument, str | bytes)]
    longest = max(map(len, texts), default=0)
    given = _measure(arguments)
    if name in _PADDING:
        _check_size(number * _ITEM_CHARACTERS)
    elif name == "replace" and texts and isinstance(subject, str) and isinstance(texts[0], str):
        _check_size(subject.count(texts[0]) * longest)
    elif name == "join" and isinstance(subject, str | bytes):
        _check_size(size * max((len(argument) for argument in arguments), default=0))
    elif name == "join":
        _check_size(len(subject) * longest)
    elif name == "tojson":
        _check_size(size // _ITEM_CHARACTERS * max(number, given))
    elif name in ("indent", "expandtabs") and isinstance(subject, str):
        _check_size((subject.count("\n") + subject.count("\t") + 1) * max(number, longest))
    elif name in ("replace", "translate", "wordwrap"):
        _check_size(size * given)
    elif name in ("format", "format_map") and isinstance(subject, str):
        if _WIDE_FIELD.search(subject):
            _refuse("formats a field wider than 999 characters")
        _check_size((subject.count("%") + subject.count("{")) * given)
    elif name == "list" and isinstance(subject, str):
        _check_size(size * _ITEM_CHARACTERS)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context  # which also keeps Jinja from running it while compiling
    def metered(context: Context, subject: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        if name not in _SELECTING_FILTERS:
            subject = _drained(subject)
            _check_growth(name, subject, [*arguments, *keywords.values()])
        return context.call(function, subject, *arguments, **keywords)

    return metered


def _drained(value: Any) -> Any:
    """A generator as a list that can be measured; any other value as it is."""
    if not isinstance(value, Iterator) or isinstance(value, jinja2.runtime.LoopContext):
        return value
    items, size = [], 0
    for item in value:
        size += _ITEM_CHARACTERS + _measure(item)
        _check_size(size)
        items.append(item)
    return items


@jinja2.pass_context
def _timed_items(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


@jinja2.pass_context
def _measured(context: Context, value: Any) -> Any:
    _check_time(context)
    _measure(value)
    return value


class _Queue(list[str]):
    """What `[]` makes: the one value that a template may change. Some for Kimi K2 keep call ids in it."""

    def append(self, item: str) -> None:
        if not isinstance(item, str) or len(item) > _MAX_QUEUED_CHARACTERS:
            raise TypeError("only a short string can be appended to a list")
        super().append(item)


class _Metering(NodeTransformer):
    """Adds checks where the sandbox has no hook: each turn of a loop, the operands of `~`, and new containers."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "timed items", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        operands = nodes.List(node.nodes, lineno=node.lineno)
        return nodes.Filter(operands, "join", [], [], None, None, lineno=node.lineno)

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        if getattr(node, "ctx", "load") != "load":
            return node
        empty = isinstance(node, nodes.List) and not node.items
        return nodes.Filter(node, "queue" if empty else "measured value", [], [], None, None, lineno=node.lineno)

    visit_Tuple = visit_Dict = visit_List

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        return self.visit_List(node) if node.name in ("varargs", "kwargs") else node


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. In a prompt it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [_GenerationBlocks, loopcontrols]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False, finalize=_measured
        )
        filters = {**self.filters, "tojson": _to_json}
        self.filters = {name: _metered_filter(name, function) for name, function in filters.items()}
        self.filters |= {"timed items": _timed_items, "measured value": _measured, "queue": _Queue}
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        del self.globals["lipsum"]  # makes any amount of text in one call

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output of the template, and of each macro and block, with this."""
        return "".join(_measured_pieces(pieces))

    def is_safe_attribute(self, owner: Any, name: str, value: Any) -> bool:
        return (isinstance(owner, _Queue) and name in ("append", "pop")) or super().is_safe_attribute(
            owner, name, value
        )

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int):
            arguments = tuple(map(_drained, arguments))
            named = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]
            _check_growth(method.__name__, subject, [*arguments, *named])
        elif function in (dict, _raise_exception):
            _measure([arguments, keywords])
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_time(context)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                _refuse(f"makes an integer of more than {_MAX_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            _check_size(left * _measure(right) if isinstance(left, int) else right * _measure(left))
        elif operator == "+" and isinstance(left, Sequence) and isinstance(right, Sequence):
            _check_size((len(left) + len(right)) * (1 if isinstance(left, str) else _ITEM_CHARACTERS))
        elif operator == "%":
            _check_growth("format", left, [right])
        return super().call_binop(context, operator, left, right)


def _measured_pieces(pieces: Iterable[str]) -> Iterator[str]:
    size = 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        yield piece
