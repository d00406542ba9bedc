import numpy as np
import pytest

from skerry.formats import F16, FORMATS, dequantize
from skerry.weights import computed, picked_rows, transposed
from tests.blocks import random_stored
from tests.cpu.harness import Store


@pytest.mark.parametrize("name", ["F32", "BF16", "Q4_0"])
def test_derived_parts_read_any_run_of_rows(name, tmp_path):
    stored = random_stored(FORMATS[name], 15, 32, np.random.default_rng(0)).reshape(3, 5, -1)
    weight, picks = Store(tmp_path).stored(FORMATS[name], stored), np.array([[14, 2, 3], [9, 9, 0]])
    (source,), values = weight.parts, weight.floats()
    for part, expected in [
        (picked_rows(source, picks), values.reshape(15, 32)[picks]),
        (transposed(source), values.swapaxes(1, 2)),
        (computed(source, (6, 80), lambda x: x + 1), values.reshape(6, 80) + 1),
    ]:
        assert part.shape == expected.shape
        rows = expected.astype(np.float16 if part.format is F16 else np.float32).reshape(-1, part.shape[-1])
        for first, stop in [(0, len(rows)), (1, 2), (len(rows) // 2, len(rows) - 1)]:
            np.testing.assert_array_equal(dequantize(part.format, part.rows(first, stop)), rows[first:stop])
