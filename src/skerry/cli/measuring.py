"""`skerry inspect`, `skerry eval` and `skerry bench`."""

from typing import Annotated

from typer import Argument, Option

from skerry.api.load_options import LoadOptions
from skerry.cli.options import Json, Source, loads_model
from skerry.errors import SkerryError


@loads_model()
def inspect(model: Source, *, loading: LoadOptions, json: Json = False) -> None:
    """Show formats, sizes and memory, without loading weights."""
    from skerry.api.inspection import inspect_opened
    from skerry.api.sources import open_with_options
    from skerry.cli import reports

    result = inspect_opened(open_with_options(model, loading))
    (reports.show_json if json else reports.show_inspection)(result)


@loads_model()
def evaluate(
    model: Annotated[
        list[str],
        Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder or a hub id; or several, to compare."),
    ],
    text: Annotated[str, Option(metavar="FILE", help="UTF-8 text to predict; - reads stdin.")],
    against: Annotated[str | None, Option(metavar="MODEL", help="A reference, which runs as it is stored.")] = None,
    window: Annotated[
        int | None, Option(metavar="N", help="Tokens in each window. [default: 512, or the context if less]")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Use only this many tokens of the text. [default: all]")
    ] = None,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw divergence against size, as .png, .svg or .pdf.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the plot if it exists.")] = False,
    *,
    loading: LoadOptions,
    json: Json = False,
) -> None:
    """Measure perplexity, and divergence from a reference model."""
    from skerry.api.measuring.comparison import compare
    from skerry.api.measuring.plotting import check_plot
    from skerry.cli import reports

    if plot is not None:
        if against is None:
            raise SkerryError("--plot draws divergence from a reference. Name one with --against.")
        check_plot(plot, force)
    comparison = compare(model, text, against, loading, window, max_tokens)
    reports.show_comparison(comparison.models, json)
    if plot is not None:
        comparison.plot(plot, force)


@loads_model()
def bench(
    model: Source,
    prompt: Annotated[str, Option(metavar="N,...", help="Prompt lengths; 0 for none.")] = "512",
    generate: Annotated[str, Option(metavar="N,...", help="Tokens to generate; 0 for none.")] = "128",
    depth: Annotated[str, Option(metavar="N,...", help="Tokens in the cache before generating.")] = "0",
    batch: Annotated[str, Option(metavar="N,...", help="Sequences that generate together.")] = "1",
    repeats: Annotated[int, Option(min=1, metavar="N", help="Timings of each workload, after a warm-up.")] = 3,
    profile: Annotated[
        bool, Option("--profile", help="Also time each operation, beside what this machine's limits allow.")
    ] = False,
    *,
    loading: LoadOptions,
    json: Json = False,
) -> None:
    """Time prompts and generation, in tokens a second."""
    from skerry.api.loading import prepare
    from skerry.api.measuring import benchmarking
    from skerry.api.measuring.profiling import ONLY_THE_CPU
    from skerry.cli import reports

    workloads = benchmarking.plan_workloads(
        _numbers("--prompt", prompt),
        _numbers("--generate", generate),
        _numbers("--depth", depth),
        _numbers("--batch", batch),
    )
    if profile and loading.cluster:
        raise SkerryError(ONLY_THE_CPU)
    prepared = prepare(model, loading)
    for workload in workloads:
        benchmarking.check_length(workload, prepared.context)
    with prepared.start() as loaded:
        result = benchmarking.benchmark(loaded, workloads, repeats, profile=profile)
    (reports.show_json if json else reports.show_benchmark)(result)


def _numbers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise SkerryError(f"{option} takes whole numbers with commas between, such as 1,16, not {text!r}.") from None
