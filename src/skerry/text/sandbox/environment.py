"""Compiles a template once, and runs it each time in an environment that has its own budget."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Cycler, Namespace

from skerry.errors import SkerryError
from skerry.text.sandbox.budget import ITEM, MAX_INTEGER_BITS, Budget, check_size, refuse
from skerry.text.sandbox.growth import check_growth, check_small
from skerry.text.sandbox.metering import Metering
from skerry.text.sandbox.values import SLOT_BYTES, ChargedNamespace, Dicts, Queue
from skerry.text.template import MAX_SOURCE_CHARACTERS, TemplateFailure

_MAX_ARGUMENTS = 2**8
_MAX_QUEUED_CHARACTERS = 2**8
_JINJAS_KEYWORDS = ("_loop_vars", "_block_vars")


class SandboxedTemplate:
    """Safe to share between threads."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            refuse(f"is longer than {MAX_SOURCE_CHARACTERS:,} characters")
        environment = _Environment(Budget(0))
        try:
            self._code = environment.compile(Metering().visit(environment.parse(source)).set_environment(environment))
        except SkerryError:
            raise
        except Exception as error:  # deep nesting alone raises three kinds
            refuse(f"is not valid Jinja ({error})")

    def render(self, context: Mapping[str, Any]) -> str:
        environment = _Environment(Budget(len(context["messages"])))
        try:
            return jinja2.Template.from_code(environment, self._code, environment.globals).render(context)
        except SkerryError:
            raise
        except Exception as error:  # a template can make Python raise anything
            cause = str(error)[:500]
        finally:
            environment.budget.release()  # the environment is part of a cycle, so it is not freed at once
        raise TemplateFailure(f"The model's chat template cannot render these messages: {cause}")


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. In a prompt it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _at_run_time(hook: Callable[[Any], Any]) -> Callable[..., Any]:
    """Jinja works out a filter of a constant while it compiles, unless the filter takes the context."""
    return jinja2.pass_context(lambda _, value: hook(value))


def _for_numbers(test: Callable[..., bool], value: Any, /, *arguments: Any, **keywords: Any) -> bool:
    """These tests use `%`, which would format a string."""
    return test(+value, *arguments, **keywords)


class _Environment(ImmutableSandboxedEnvironment):
    # This also keeps Jinja from working them out while it compiles.
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    intercepted_unops = frozenset(ImmutableSandboxedEnvironment.default_unop_table)

    def __init__(self, budget: Budget) -> None:
        extensions = [_GenerationBlocks, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False, cache_size=0)
        self.budget = budget
        filters = {**self.filters, "tojson": self._to_json}
        self.filters = {name: jinja2.pass_context(partial(self._filter, name, each)) for name, each in filters.items()}
        hooks: dict[str, Callable[[Any], Any]] = {
            "timed": budget.tick,
            "kept": budget.keep,
            "each": budget.keep_each,
            "queue": lambda _: budget.keep(Queue()),
            "measured": self._measured,
            "printed": self._printed,
            "concatenated": lambda parts: self.concat(map(self._text, parts)),
            "spread": self._spread,
        }
        self.filters |= {f"environment {name}": _at_run_time(hook) for name, hook in hooks.items()}
        tests: dict[str, Any] = self.tests
        tests |= {name: partial(_for_numbers, tests[name]) for name in ("odd", "even", "divisibleby")}
        # Not the classes themselves, through which `dict.update(x)` would change a value.
        self.globals.update(dict=Dicts(budget), namespace=self._namespace)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        del self.globals["lipsum"]  # makes any amount of text in one call

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins the output of the template, and of each macro and block, with this."""
        kept, size = [], 0
        for piece in pieces:
            size += len(piece)
            check_size(size)
            kept.append(self.budget.tick(piece))
        return self.budget.keep("".join(kept))

    def getitem(self, owner: Any, key: Any) -> Any:
        return super().getitem(owner, self.budget.tick(key))

    def call_test(self, *arguments: Any, **keywords: Any) -> Any:
        return self.budget.tick(super().call_test(*arguments, **keywords))

    def is_safe_attribute(self, owner: Any, name: str, value: Any) -> bool:
        queueing = isinstance(owner, Queue) and name in ("append", "pop")
        return queueing or super().is_safe_attribute(owner, name, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        named = {key: value for key, value in keywords.items() if key not in _JINJAS_KEYWORDS}
        if len(arguments) + len(named) > _MAX_ARGUMENTS:
            refuse(f"makes a call with more than {_MAX_ARGUMENTS} arguments")
        if isinstance(function, Macro):
            if function.catch_varargs or function.catch_kwargs:  # they become a tuple and a mapping
                self.budget.size([arguments, [value for key, value in named.items() if key != "caller"]])
        elif isinstance(function, LoopContext):
            arguments, named = tuple(map(self.budget.keep_each, (*arguments, *named.values()))), {}
        elif function is _raise_exception:
            self.budget.size([arguments, named])
        elif not isinstance(function, jinja2.Undefined | Dicts) and function is not safe_range:
            arguments = tuple(map(self._listed, arguments))
            self._check_method(function, arguments, named)
        return self._result(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = self.budget
        if operator == "+" and isinstance(left, str) and isinstance(right, str):
            check_size(len(left) + len(right))
        elif operator == "+" and isinstance(left, list | tuple):
            return budget.keep_joined(left + right, left, right)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            check_size(0 if isinstance(repeated, float) else count * budget.size(repeated))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * right > MAX_INTEGER_BITS:
                refuse(f"makes an integer of more than {MAX_INTEGER_BITS:,} bits")
        elif operator == "%" and isinstance(left, str):
            check_growth(budget, "%", left, [right], {})
        elif operator == "-" and not (isinstance(left, int | float) and isinstance(right, int | float)):
            check_small("-", budget.size([left, self._listed(right)]))  # a mapping's keys are a set
        return budget.keep(self.binop_table[operator](left, right))

    def call_unop(self, context: Context, operator: str, operand: Any) -> Any:
        return self.budget.keep(self.unop_table[operator](operand))

    def _filter(
        self, name: str, function: Callable[..., Any], context: Context, subject: Any, /, *arguments: Any, **named: Any
    ) -> Any:
        if name not in ("length", "count", "default", "d"):  # which treat a generator in their own way
            subject = self._listed(subject)
        check_growth(self.budget, "%" if name == "format" else name, subject, arguments, named)
        if name == "unique":
            subject = self.budget.keep_each(subject)  # values can be chosen to collide in its set
        return self._result(context.call(function, subject, *arguments, **named))

    def _result(self, value: Any) -> Any:
        """A generator runs at once, so that it holds nothing unseen. It stays an iterator, which is never false."""
        if isinstance(value, Iterator) and not isinstance(value, LoopContext):
            return iter(self._listed(value))
        return self._measured(value) if type(value) in (list, tuple, dict, bytes) else self.budget.keep(value)

    def _listed(self, value: Any) -> Any:
        """An iterator as a list that can be measured; any other value as it is."""
        if not isinstance(value, Iterator) or isinstance(value, LoopContext):
            return value
        items, size = [], 0
        for item in self.budget.keep_each(value):
            size += ITEM + self.budget.size(item)
            check_size(size)
            items.append(item)
        return self.budget.keep(items)

    def _measured(self, value: Any) -> Any:
        self.budget.size(value)
        return value

    def _text(self, value: Any) -> str:
        return self.budget.keep(value if type(value) is str else str(self._measured(value)))

    def _printed(self, value: Any) -> str:
        self.budget.charge(8)  # its place in the list of what has been printed
        return self._text(value)

    def _spread(self, arguments: Iterable[Any]) -> list[Any]:
        listed: list[Any] = self._listed(iter(arguments))
        check_small("a call", len(listed))
        return listed

    def _check_method(self, function: Any, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        # The sandbox wraps str.format.
        method = function if hasattr(function, "__self__") else getattr(function, "__wrapped__", function)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "a function")
        if isinstance(owner, Queue) and name in ("append", "pop"):
            self._check_queueing(owner, arguments)
        elif isinstance(owner, str) and name == "join" and arguments:
            check_growth(self.budget, name, arguments[0], [owner], {})
        elif not isinstance(owner, Dicts | _Environment):  # ours count for themselves
            subject = None if isinstance(owner, LoopContext | Cycler | date) else owner
            check_growth(self.budget, name, subject, arguments, named)

    def _check_queueing(self, queue: Queue, arguments: tuple[Any, ...]) -> None:
        if self.budget.is_measured(queue):
            raise TypeError("a list cannot change once it has been printed, filtered or put in another")
        if not all(isinstance(each, str | int) and len(str(each)) <= _MAX_QUEUED_CHARACTERS for each in arguments):
            raise TypeError("only a short string can be appended to a list")
        self.budget.charge(SLOT_BYTES)

    def _namespace(self, pairs: Any = (), /, **named: Any) -> Namespace:
        namespace = ChargedNamespace(self.budget)
        for name, value in Dicts(self.budget)(pairs, **named).items():
            namespace[name] = value
        return namespace

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        if indent is None and separators is None:
            return encoder.encode(value)
        return self.concat(encoder.iterencode(value))
