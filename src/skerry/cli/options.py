"""Arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from skerry.api.load_options import LoadOptions, option_parameters
from skerry.errors import SkerryError

Source = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, org/name, or org/name-GGUF:Q4_K_M.")
]
Threads = Annotated[int | None, Option(help="[default: the physical cores that this process may use]")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

MaxTokens = Annotated[int | None, Option(help="Longest answer. [default: until the context is full]")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token.")]
TopP = Annotated[float | None, Option(help="Keep the likeliest tokens that make up this probability.")]
TopK = Annotated[int | None, Option(help="Keep this many of the likeliest tokens; 0 keeps all.")]
MinP = Annotated[float | None, Option(help="Drop tokens under this share of the top probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, discourages tokens already seen.")]


def loads_model(answers: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Offers the loading options in place of a command's parameter `loading`, which gets them as one `LoadOptions`."""
    offered = []
    for parameter in option_parameters():
        (flag,) = parameter.annotation.__metadata__
        if answers or not flag.for_answers:
            option = Option(help=flag.help, metavar=flag.metavar)
            offered.append(parameter.replace(annotation=Annotated[flag.kind | None, option]))

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_options(**given: Any) -> None:
            loading = LoadOptions(**{parameter.name: given.pop(parameter.name) for parameter in offered})
            command(**given, loading=loading)

        own = inspect.signature(command)
        parameters = [new for old in own.parameters.values() for new in (offered if old.name == "loading" else [old])]
        with_options.__dict__["__signature__"] = own.replace(parameters=parameters)
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate


def numbers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise SkerryError(f"{option} takes whole numbers with commas between, such as 1,16, not {text!r}.") from None
