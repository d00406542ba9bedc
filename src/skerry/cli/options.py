"""Arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from skerry.errors import SkerryError

Source = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, org/name, or org/name-GGUF:Q4_K_M.")
]
Scheme = Annotated[str | None, Option(help="Quantize once into the cache, as Q4_K_M, Q8_0, ... [default: as stored]")]
Kv = Annotated[str, Option(help="Format of the key-value cache: f16, q8 or q4.")]
Context = Annotated[int | None, Option(help="Most tokens in a sequence. [default: the model's, if memory allows]")]
Threads = Annotated[int | None, Option(help="[default: the physical cores that this process may use]")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str, Option(help="auto, or torch for the slow reference.")]
PrefixCache = Annotated[
    str | None, Option(metavar="SIZE", help="Most memory to keep for repeated prompts, such as 8GiB.")
]
PersistCache = Annotated[
    str | None, Option(metavar="SIZE", help="Also keep that cache on disk, up to this size, across restarts.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

MaxTokens = Annotated[int | None, Option(help="Longest answer. [default: until the context is full]")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token.")]
TopP = Annotated[float | None, Option(help="Keep the likeliest tokens that make up this probability.")]
TopK = Annotated[int | None, Option(help="Keep this many of the likeliest tokens; 0 keeps all.")]
MinP = Annotated[float | None, Option(help="Drop tokens under this share of the top probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, discourages tokens already seen.")]


def numbers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise SkerryError(f"{option} takes whole numbers with commas between, such as 1,16, not {text!r}.") from None
