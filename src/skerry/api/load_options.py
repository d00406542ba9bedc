"""The options of everything that loads a model.

A field of `LoadOptions` is a keyword of `load` and `inspect` and an option of each command that loads a model, with no
more to write. The command line imports this module to start, so it imports nothing slow.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ParamSpec, Protocol, TypeVar

Source = str | os.PathLike[str]
_Keywords = ParamSpec("_Keywords")
_Result = TypeVar("_Result", covariant=True)


@dataclass(frozen=True)
class Flag:
    """How the command line offers an option."""

    help: str
    metavar: str | None = None
    kind: Any = str  # that it is parsed as
    for_answers: bool = False  # only on the commands that answer prompts


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """As the user gave them. `sources.open_with_options` checks them."""

    scheme: Annotated[str | None, Flag("Run it as Q4_K_M, Q8_0, W4A16, ... [default: as stored]", "SCHEME")] = None
    rules: Annotated[
        Source | None, Flag("Formats, devices and dumps by part of the model; Skerry's or KTransformers'.", "FILE")
    ] = None
    kv: Annotated[str, Flag("Format of the key-value cache: f16, q8 or q4.", "FORMAT")] = "f16"
    context: Annotated[
        int | None, Flag("Most tokens in a sequence. [default: the model's, if memory allows]", "N", int)
    ] = None
    threads: Annotated[int | None, Flag("CPU threads. [default: the physical cores that may be used]", "N", int)] = None
    device: Annotated[
        str, Flag("auto, cpu, cuda, cuda:N or another torch device; or several, with commas.", "DEVICE")
    ] = "auto"
    map_device: Annotated[
        Mapping[str, str] | Sequence[str] | None,
        Flag("Use one device in place of another, as in npu=cpu. May be repeated.", "FROM=TO", list[str]),
    ] = None
    memory: Annotated[int | str | None, Flag("Most RAM to use, such as 16GiB. [default: what is free]", "SIZE")] = None
    gpu_memory: Annotated[
        int | str | None, Flag("Most memory to use on each GPU, such as 12GiB. [default: what is free]", "SIZE")
    ] = None
    backend: Annotated[str, Flag("auto, or torch for the slow reference.", "BACKEND")] = "auto"
    cluster: Annotated[
        str | None, Flag("Split the layers over the nodes of this Ray cluster, such as 10.0.0.1:6379.", "ADDRESS")
    ] = None
    chat_template: Annotated[Source | None, Flag("Jinja, in place of the model's own.", "FILE", for_answers=True)] = (
        None
    )
    prefix_cache: Annotated[
        int | str | None, Flag("Most memory to keep for repeated prompts, such as 8GiB.", "SIZE", for_answers=True)
    ] = None
    persist_cache: Annotated[
        int | str | None,
        Flag("Also keep that cache on disk, up to this size, across restarts.", "SIZE", for_answers=True),
    ] = None
    speculate: Annotated[
        bool, Flag("Check several tokens a step where the answer repeats its context.", None, bool, for_answers=True)
    ] = True

    @property
    def as_stored(self) -> "LoadOptions":
        """For a reference model: the same machine, and nothing that changes what is computed."""
        return replace(self, scheme=None, rules=None, kv="f16")


class _WithKeywords(Protocol[_Keywords, _Result]):
    def __call__(self, model: Source, *args: _Keywords.args, **kwargs: _Keywords.kwargs) -> _Result: ...


def spread(
    options: Callable[_Keywords, LoadOptions],
) -> Callable[[Callable[[Source, LoadOptions], _Result]], _WithKeywords[_Keywords, _Result]]:
    """`@spread(LoadOptions)` makes a function of a model and its options take each option as a keyword."""

    def decorate(function: Callable[[Source, LoadOptions], _Result]) -> Any:
        @functools.wraps(function)
        def with_keywords(model: Source, **keywords: Any) -> _Result:
            from skerry.engine.arguments import check_keywords

            check_keywords(keywords, [field.name for field in fields(LoadOptions)])
            return function(model, LoadOptions(**keywords))

        own = inspect.signature(function)
        keywords = (each.replace(annotation=each.annotation.__origin__) for each in option_parameters())
        with_keywords.__dict__["__signature__"] = own.replace(parameters=[own.parameters["model"], *keywords])
        return with_keywords

    return decorate


def option_parameters() -> list[inspect.Parameter]:
    return list(inspect.signature(LoadOptions).parameters.values())
