"""Arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, cast

from typer import Argument, Option

from skerry.api.load_options import Flag, LoadOptions, option_parameters

if TYPE_CHECKING:
    from skerry.api.answering.options import GenerationOptions

Source = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, org/name, or org/name-GGUF:Q4_K_M.")
]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. [default: the physical cores that may be used]")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

_Command: TypeAlias = Callable[..., None]
_SAMPLING = (
    ("max_tokens", Flag("Longest answer. [default: until the context is full]", "N", int)),
    ("seed", Flag("Makes sampling repeatable.", "N", int)),
    ("stop", Flag("End before this text. May be repeated.", "TEXT", list[str])),
    ("temperature", Flag("0 takes the likeliest token.", "X", float)),
    ("top_p", Flag("Keep the likeliest tokens that make up this probability.", "X", float)),
    ("top_k", Flag("Keep this many of the likeliest tokens; 0 keeps all.", "N", int)),
    ("min_p", Flag("Drop tokens under this share of the top probability.", "X", float)),
    ("repetition_penalty", Flag("Above 1, discourages tokens already seen.", "X", float)),
)


def loads_model(answers: bool = False) -> Callable[[_Command], _Command]:
    """Offers the loading options in place of a command's parameter `loading`, which gets them as one `LoadOptions`."""
    flags = [(each.name, each.annotation.__metadata__[0], each.default) for each in option_parameters()]
    offered = [
        _option(name, flag, "Loading", default) for name, flag, default in flags if answers or not flag.for_answers
    ]
    return functools.partial(_offer, offered, "loading", LoadOptions)


def samples(command: _Command) -> _Command:
    """In the same way, the parameter `sampling` gets checked `GenerationOptions`."""
    return _offer([_option(name, flag, "Sampling") for name, flag in _SAMPLING], "sampling", _checked_sampling, command)


def _checked_sampling(**given: Any) -> "GenerationOptions":
    from skerry.api.answering.options import GenerationOptions, check_options

    check_options(options := cast(GenerationOptions, given))
    return options


def _option(name: str, flag: Flag, heading: str, default: object = None) -> inspect.Parameter:
    option = Option(help=flag.help, metavar=flag.metavar, rich_help_panel=heading)
    parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
    return parameter.replace(annotation=Annotated[flag.kind | None, option])


def _offer(
    offered: Sequence[inspect.Parameter], name: str, gather: Callable[..., object], command: _Command
) -> _Command:
    """Typer reads a command's options from its signature, where `offered` take the place of `name`."""

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        given[name] = gather(**{parameter.name: given.pop(parameter.name) for parameter in offered})
        command(**given)

    own = inspect.signature(command)
    parameters = [new for old in own.parameters.values() for new in (offered if old.name == name else [old])]
    with_options.__dict__["__signature__"] = own.replace(parameters=parameters)
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options
