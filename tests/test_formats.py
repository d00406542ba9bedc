import gguf
import numpy as np
import pytest

from skerry.errors import SkerryError
from skerry.formats import FORMATS, BlockFormat, dequantize, format_named, pack, unpack
from tests.blocks import random_stored


@pytest.mark.parametrize("name", FORMATS)
def test_decodes_as_the_gguf_package_does(name):
    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name]
    assert (format.block, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    stored = random_stored(format, 7, 512, np.random.default_rng(0))
    np.testing.assert_array_equal(dequantize(format, stored), gguf.dequantize(stored, kind))


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if isinstance(format, BlockFormat)])
def test_packing_restores_every_bit(name):
    format = FORMATS[name]
    stored = random_stored(format, 7, 512, np.random.default_rng(1))
    np.testing.assert_array_equal(pack(format, unpack(format, stored)).reshape(stored.shape), stored)


def test_names_ignore_case_and_unknown_ones_are_refused():
    assert format_named("q4_k") is FORMATS["Q4_K"]
    with pytest.raises(SkerryError, match=r"TQ1_0.*Q4_K"):
        format_named("TQ1_0")
