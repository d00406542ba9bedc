"""A published model, from the hub to an answer. The first run downloads 270 MB."""

import pytest
import torch
import transformers

import skerry
from tests.processes import python

pytestmark = pytest.mark.real_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A skerry is a rocky islet, too small for anyone to live on. Sailors along northern coasts learned the name of "
    "every one, because the sea hides many of them at high tide and a chart is little help in fog. The first "
    "lighthouses there burned coal, and their keepers rowed out with supplies twice a month, weather permitting.\n\n"
    "def depth(reading, tide):\n    return max(reading - tide, 0)\n"
)


def test_logits_match_transformers_unquantized_and_stay_close_quantized():
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    with torch.no_grad():
        oracle = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        expected = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)

    def divergence(scheme):
        with skerry.load(MODEL, scheme=scheme) as model:
            assert model.encode(TEXT) == ids
            actual = torch.tensor(model.logits(ids)).log_softmax(-1)
        return float((expected.exp() * (expected - actual)).sum(-1).mean())

    assert divergence(None) < 1e-4
    assert divergence("Q8_0") < 0.01


def test_the_command_line_quantizes_and_answers():
    options = ["--scheme", "Q4_K_M", "--temperature", "0", "--max-tokens", "20"]
    assert "Paris" in python("-m", "skerry", "run", MODEL, "What is the capital of France?", *options).stdout
