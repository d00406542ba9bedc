"""How fast each weight format decodes, as a share of the memory ceiling.

    python -m benchmarks.formats [--formats Q4_K,W8A8] [--isas avx512,avx2] [--threads N] [--megabytes 192]

One token passes through square matrices of random blocks, a stage for each, until far more has been read than a cache
holds. That includes rounding the input and the threads' waits. The ceiling is read beside every timing.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import argument_parser
from skerry.backends.cpu.ceilings import MemoryProbe
from skerry.backends.cpu.descriptor import Descriptor
from skerry.backends.cpu.packing import PackedWeights
from skerry.backends.cpu.paged_cache import PagedCache
from skerry.backends.cpu.recording import Recorder
from skerry.backends.cpu.vector import InstructionSet, best_instruction_set, runnable
from skerry.checkpoints import StoredTensor
from skerry.cli.reports import show_table
from skerry.executor import Chunk, Limits
from skerry.formats import GGUF_FORMATS, Format, bits_per_weight, format_named, row_bytes
from skerry.machine import default_threads
from skerry.ops import Linear
from skerry.quantization.rounding.plain import grouped_format
from skerry.weights import Weight

WIDTH = 2048
ROUNDS = 5


def all_formats() -> dict[str, Format]:
    names = ("W2A16_G64", "W3A16", "W4A16", "W4A16_G32", "W8A16", "W8A8", "FP8")
    grouped = {name: grouped_format(format_named(name), WIDTH) for name in names}
    gptq = replace(grouped["W4A16"], zero_points=True)
    groups = np.random.default_rng(0).permutation(np.arange(WIDTH) // gptq.group)
    return {**GGUF_FORMATS, **grouped, "GPTQ": gptq, "GPTQ-act-order": replace(gptq, column_groups=lambda: groups)}


def random_matrix(format: Format, path: Path) -> StoredTensor:
    """Two fixed bits in each byte keep every float that they may be part of finite and normal."""
    stored = np.random.default_rng(0).integers(0, 256, (WIDTH, row_bytes(format, WIDTH)), np.uint8)
    (stored & 0xBF | 0x20).tofile(path)
    return StoredTensor(path.name, format, (WIDTH, WIDTH), path, 0)


def decoding_rate(isa: InstructionSet, matrix: StoredTensor, count: int, probe: MemoryProbe) -> tuple[float, float]:
    """Matrices a second, and that over the ceiling's bytes a second."""
    step, weights = Descriptor(Limits(1, 1, 1), 1, probe.team.threads), PackedWeights(isa)
    recorder = Recorder(isa, step, weights, PagedCache([], 0, step))
    x = recorder.input(WIDTH)
    for name in map(str, range(count)):
        rounded = recorder.add(x, x, 1.0)  # a pass of its own, as between a model's products
        (y,) = recorder.linear(rounded, Linear(Weight(name, name, "mlp", 0, matrix.shape, (matrix,))))
    program, _ = recorder.finish(y)
    weights.load(probe.team)
    step.describe([Chunk([0], 0, [0], 0)])
    x.buffer.array(WIDTH)[:] = np.random.default_rng(0).standard_normal(WIDTH)
    rates, shares = [], []
    for _ in range(ROUNDS):
        ceiling, started = probe.bytes_per_second(), time.perf_counter()
        program.run(probe.team, 1)
        rates.append(count / (time.perf_counter() - started))
        shares.append(rates[-1] / ceiling)
    return statistics.median(rates), statistics.median(shares)


def main() -> None:
    formats, isas = all_formats(), {isa.name: isa for isa in runnable()}
    usual = dict.fromkeys(name for name in (best_instruction_set().name, "avx2") if name in isas)
    parser = argument_parser(__doc__)
    parser.add_argument("--formats", default=",".join(formats), help=f"default: {', '.join(formats)}")
    parser.add_argument("--isas", default=",".join(usual), help=f"some of {', '.join(isas)}")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--megabytes", type=int, default=192, help="to read for each format; several times the caches")
    arguments = parser.parse_args()
    names, isa_names = arguments.formats.split(","), arguments.isas.split(",")
    if unknown := (set(names) - set(formats)) | (set(isa_names) - set(isas)):
        parser.error(f"there is no {', '.join(unknown)} here; --help lists the choices")
    if min(arguments.threads, arguments.megabytes) < 1:
        parser.error("--threads and --megabytes must be 1 or more")
    probe = MemoryProbe(arguments.threads)
    table = [["format", "bits", *(cell for isa in isa_names for cell in (f"{isa}, GB/s", "of the ceiling"))]]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            matrix, size = random_matrix(formats[name], Path(folder, name)), WIDTH * row_bytes(formats[name], WIDTH)
            table.append([name, f"{bits_per_weight(formats[name]):.2f}"])
            for isa in isa_names:
                rate, share = decoding_rate(isas[isa], matrix, -(-arguments.megabytes * 10**6 // size), probe)
                table[-1] += [f"{rate * size / 1e9:.1f}", f"{share * size:.0%}"]
    print(f"{arguments.threads} threads, medians of {ROUNDS} timings, in stored bytes\n")
    show_table(table, left_columns=1)


if __name__ == "__main__":
    main()
