"""Whole models with a quantized cache."""

import numpy as np
import pytest

from skerry.cache.layout import KeysAndValues
from skerry.errors import SkerryError
from skerry.layers.cache_format import with_cache_format
from skerry.layers.decoder import find
from tests.models.running import PROMPT, load, relative_errors


@pytest.mark.parametrize(("variant", "kv", "most"), [("qwen2-moe", "q4", 0.5), ("llama", "q8", 0.05)])
def test_logits_stay_near_those_of_transformers(tiny, make_executor, variant, kv, most):
    plain, expected = load(tiny(variant).folder).decoder, tiny(variant).logits
    decoder = with_cache_format(plain, kv)
    assert decoder.cache_bytes_per_token < 0.65 * plain.cache_bytes_per_token
    assert {cache.biased_keys for cache in find(decoder, KeysAndValues)} == {variant == "qwen2-moe"}
    errors = relative_errors(make_executor(decoder).run([PROMPT]), expected)
    assert most / 25 < np.median(errors) < most


def test_an_unknown_format_is_refused(tiny):
    with pytest.raises(SkerryError, match="f16, q8, q4"):
        with_cache_format(load(tiny("llama").folder).decoder, "q5")
