"""Arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from skerry.errors import SkerryError

Source = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, org/name, or org/name-GGUF:Q4_K_M.")
]
Scheme = Annotated[str | None, Option(help="Quantize once into the cache, as Q4_K_M, Q8_0, ... [default: as stored]")]
Kv = Annotated[str, Option(help="Format of the key-value cache: f16.")]
Context = Annotated[int | None, Option(help="Most tokens in a sequence. [default: the model's, if memory allows]")]
Threads = Annotated[int | None, Option(help="[default: the physical cores that this process may use]")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str, Option(help="auto, or torch for the slow reference.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def numbers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise SkerryError(f"{option} takes whole numbers with commas between, such as 1,16, not {text!r}.") from None
