"""`skerry quantize`."""

from typing import Annotated

from typer import Context, Option

import skerry
from skerry.cli.options import Source, Threads


def quantize(
    invocation: Context,
    model: Source,
    out: Annotated[
        str, Option("--out", "--output", "-o", metavar="PATH", help="The GGUF file or the folder to write.")
    ],
    scheme: Annotated[
        str | None,
        Option(
            metavar="SCHEME", help="A llama.cpp name, W4A16, W8A16, W3A16, W2A16 or W8A8. [default: Q4_K_M or W4A16]"
        ),
    ] = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Choose the best formats that fit in this, such as 780MiB.")
    ] = None,
    bits: Annotated[float | None, Option(metavar="X", help="The same, as bits of the output for each weight.")] = None,
    effort: Annotated[
        str, Option(metavar="EFFORT", help="fast, calibrated, or tuned (which needs torch).")
    ] = "calibrated",
    calibration: Annotated[
        str | None, Option(metavar="FILE", help="Text, JSON Lines or an importance matrix. [default: Skerry's text]")
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(metavar="N", help="The most tokens to calibrate on. [default: 100000]")
    ] = None,
    rules: Annotated[
        str | None, Option(metavar="FILE", help="Formats for parts of the model, which come first.")
    ] = None,
    save_rules: Annotated[str | None, Option(metavar="FILE", help="Write the chosen formats as rules.")] = None,
    format: Annotated[
        str | None, Option(metavar="FORMAT", help="gguf, gptq, awq or compressed-tensors. [default: by the scheme]")
    ] = None,
    group_size: Annotated[
        int | None,
        Option(metavar="N", help="Columns that share a scale in W4A16 and its like; -1 for a row. [default: 128]"),
    ] = None,
    split_size: Annotated[str | None, Option(metavar="SIZE", help="The most in one file, such as 48GB.")] = None,
    card: Annotated[bool, Option("--card", help="Write a model card too.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    seed: Annotated[int, Option(metavar="N", help="Picks the samples of the calibration text.")] = 0,
    device: Annotated[
        str, Option(metavar="DEVICE", help="Where to tune: auto, cpu, cuda, or several, as in cuda:0,cuda:1.")
    ] = "auto",
    threads: Threads = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Round the layers on the nodes of this Ray cluster.")
    ] = None,
) -> None:
    """Write a quantized copy of a model."""
    from skerry.cli import reports

    given = {name: value for name, value in invocation.params.items() if value is not None}
    reports.show_quantization(skerry.quantize(**given))
