"""The commands and their options."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import skerry
from skerry.api.load_options import LoadOptions
from skerry.cli import options as shared
from skerry.cli.housekeeping import cache
from skerry.cli.options import Json, Source, loads_model, numbers
from skerry.cli.quantizing import quantize
from skerry.cli.serving import serve
from skerry.cli.terminal import note

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Typer puts braces round a required argument."""
        return [piece.strip("{}").upper() for piece in super().collect_usage_pieces(ctx)]


def run_command() -> None:
    """Typer itself turns Ctrl-C into status 130, and a closed pipe into a quiet exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows would give a file or a pipe its code page, and CRLF
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace", newline="\n")
    try:
        app(prog_name="skerry", windows_expand_args=False)  # or a prompt's *, ~ and $NAME would be replaced
    except (skerry.SkerryError, OSError) as error:
        note(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        note("Error: Out of memory. Ask for a smaller --scheme or --context.")
        sys.exit(1)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"skerry {skerry.__version__}")
        raise typer.Exit


@app.callback()
def _skerry(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Quantize mixture-of-experts language models and run them on the machine you have."""


@app.command(cls=_Command, context_settings={"allow_extra_args": True})
@loads_model(answers=True)
def run(
    invocation: typer.Context,
    model: Source,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="One turn; - reads it from stdin. With none, a chat opens.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: shared.MaxTokens = None,
    seed: shared.Seed = None,
    stop: shared.Stop = None,
    temperature: shared.Temperature = None,
    top_p: shared.TopP = None,
    top_k: shared.TopK = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    *,
    loading: LoadOptions,
) -> None:
    """Answer a prompt, or chat. Sampling options default to the model's own."""
    from skerry.api.answering.options import GenerationOptions, check_options
    from skerry.api.loading import prepare
    from skerry.cli.chat import Conversation, check_first_turn, note_unread_stdin, read_prompt

    if invocation.args:
        raise skerry.SkerryError(
            f"{invocation.args[0]!r} is one argument too many. Put quotes round a prompt or value of several words."
        )
    options = GenerationOptions(
        max_tokens=max_tokens,
        seed=seed,
        stop=stop,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
    )
    check_options(options)
    if raw and system is not None:
        raise skerry.SkerryError("--system needs the chat template, which --raw turns off. Give only one of them.")
    given_inline = prompt not in (None, "-")
    prompt = None if prompt is None else read_prompt(prompt, raw)
    prepared = prepare(model, loading)
    if loading.may_quantize or prompt is None:
        check_first_turn(prepared, prompt, raw, system)
    if given_inline:
        note_unread_stdin()
    with prepared.start() as loaded:
        conversation = Conversation(loaded, options, raw, system)
        if prompt is None:
            conversation.hold()
        else:
            conversation.answer(prompt)


app.command(cls=_Command)(serve)


app.command(cls=_Command)(quantize)
app.command(cls=_Command)(cache)


@app.command(cls=_Command)
@loads_model()
def inspect(
    model: Source,
    *,
    loading: LoadOptions,
    json: Json = False,
) -> None:
    """Show formats, sizes and memory, without loading weights."""
    from skerry.api import inspection
    from skerry.api.sources import open_with_options
    from skerry.cli import reports

    result = inspection.inspect_opened(open_with_options(model, loading))
    (reports.show_json if json else reports.show_inspection)(result)


@app.command("eval", cls=_Command)
@loads_model()
def evaluate(
    model: Annotated[
        list[str], Argument(metavar="MODEL...", help="GGUF files, Hugging Face folders or hub ids, to compare.")
    ],
    text: Annotated[Path, Option(metavar="FILE", help="UTF-8 text to predict.")],
    against: Annotated[str | None, Option(metavar="MODEL", help="A reference, which runs as it is stored.")] = None,
    window: Annotated[int | None, Option(help="Tokens in each window. [default: 512, or the context if less]")] = None,
    max_tokens: Annotated[int | None, Option(help="Use only this many tokens of the text. [default: all]")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw divergence against size, as .png, .svg or .pdf.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the plot if it exists.")] = False,
    *,
    loading: LoadOptions,
    json: Json = False,
) -> None:
    """Measure perplexity, and divergence from a reference model."""
    from contextlib import nullcontext

    from skerry.api.loading import prepare
    from skerry.api.measuring import comparison, evaluation, plotting
    from skerry.cli import reports
    from skerry.user_files import user_path

    evaluation.check_request(text, window, max_tokens)
    if plot is not None:
        if against is None:
            raise skerry.SkerryError("--plot draws divergence from a reference. Name one with --against.")
        plot = user_path("plot", plot)
        plotting.check_plot(plot, force)
    models = [prepare(each, loading) for each in model]
    reference = None if against is None else prepare(against, loading.as_stored)
    if len(models) > 1 or plot is not None:
        results = comparison.compare(models, text, reference, window, max_tokens)
        reports.show_comparison(results, json)
        if plot is not None and reference is not None:
            comparison.plot_comparison(results, text, reference, plot, force)
        return
    if loading.may_quantize:
        evaluation.check_models([*models, reference] if reference else models, text, window)
    if reference and not comparison.fit_together(models[0], reference):
        result = comparison.compare(models, text, reference, window, max_tokens)[0].evaluation
    else:
        with models[0].start() as loaded, reference.start() if reference else nullcontext() as loaded_reference:
            result = evaluation.evaluate(loaded, text, loaded_reference, window, max_tokens)
    (reports.show_json if json else reports.show_evaluation)(result)


@app.command(cls=_Command)
@loads_model()
def bench(
    model: Source,
    prompt: Annotated[str, Option(metavar="N,...", help="Prompt lengths; 0 for none.")] = "512",
    generate: Annotated[str, Option(metavar="N,...", help="Tokens to generate; 0 for none.")] = "128",
    depth: Annotated[str, Option(metavar="N,...", help="Tokens in the cache before generating.")] = "0",
    batch: Annotated[str, Option(metavar="N,...", help="Sequences that generate together.")] = "1",
    repeats: Annotated[int, Option(min=1, help="Timings of each workload, after a warm-up.")] = 3,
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
    from skerry.cli import reports

    workloads = benchmarking.plan_workloads(
        numbers("--prompt", prompt),
        numbers("--generate", generate),
        numbers("--depth", depth),
        numbers("--batch", batch),
    )
    prepared = prepare(model, loading)
    for workload in workloads:
        benchmarking.check_length(workload, prepared.context)
    with prepared.start() as loaded:
        result = benchmarking.benchmark(loaded, workloads, repeats, profile=profile)
    (reports.show_json if json else reports.show_benchmark)(result)
