"""Time calibrated rounding of one random matrix on one thread, and compare its error with the fast encoder's.

    python -m benchmarks.rounding Q4_K IQ4_XS W4A16 --rows 1024 --columns 1024

Times include making and factoring the metric. The inputs are synthetic, so the errors only show that feedback works.
"""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import argument_parser
from skerry.formats import GroupedScheme, dequantize, format_named
from skerry.quantization.rounding import Metric, round_matrix
from skerry.quantization.rounding.plain import grouped_format

DIRECTIONS = 64
JUDGED_ROWS = 64


def synthetic_moment(columns: int, rng: np.random.Generator) -> np.ndarray:
    """Of inputs with some strong directions, and channels of unequal size."""
    directions = rng.standard_normal((DIRECTIONS, columns), np.float32) / np.float32(DIRECTIONS**0.5)
    sizes = rng.lognormal(0, 0.5, columns).astype(np.float32)
    return (directions.T @ directions + np.eye(columns, dtype=np.float32)) * sizes * sizes[:, None]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("formats", nargs="+")
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--columns", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    values = (rng.standard_t(8, (arguments.rows, arguments.columns)) * 0.02).astype(np.float32)
    moment, judged = synthetic_moment(arguments.columns, rng), values[:JUDGED_ROWS]

    print(f"{'format':16}{'ns per weight':>14}{'error / fast':>14}")
    for name in arguments.formats:
        named = format_named(name)
        format = grouped_format(named, arguments.columns) if isinstance(named, GroupedScheme) else named
        round_matrix(judged, format, Metric(moment))  # compiles
        seconds = []
        for _ in range(arguments.rounds):
            start = time.thread_time()
            stored = round_matrix(values, format, Metric(moment))
            seconds.append(time.thread_time() - start)
        errors = [
            dequantize(format, rows) - judged for rows in (stored[:JUDGED_ROWS], round_matrix(judged, format, None))
        ]
        calibrated, fast = ((error @ moment * error).sum() for error in errors)
        print(f"{name:16}{np.median(seconds) / values.size * 1e9:14.0f}{calibrated / fast:14.3f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
