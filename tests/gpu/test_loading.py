"""From a checkpoint to tokens through `skerry.load`, against transformers."""

import numpy as np
import pytest

import skerry
from tests.gpu.comparison import MODEL, assert_close, assert_mostly_close, needs_gpu
from tests.tiny import reference_logits, save_tiny

pytestmark = needs_gpu
TOKENS = np.random.default_rng(0).integers(331, size=150).tolist()


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_logits_and_greedy_tokens(tmp_path, architecture):
    reference = save_tiny(tmp_path, architecture)
    prompts = [TOKENS[:length] for length in (1, 7, 60, 64, 150)]
    with skerry.load(tmp_path, device="cuda") as model:
        assert_mostly_close(model.logits(TOKENS), reference_logits(reference, TOKENS))
        completions = model.generate_batch(prompts, max_tokens=20, temperature=0, ignore_eos=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = reference_logits(reference, [*prompt, *completion.tokens])[len(prompt) - 1 : -1].argmax(1)
        assert np.sum(expected == completion.tokens) >= 19


def test_a_quantized_model_agrees_with_the_torch_backend(tmp_path):
    save_tiny(tmp_path / "model", hidden_size=256)
    skerry.quantize(tmp_path / "model", tmp_path / "model.gguf", scheme="Q4_K_M", effort="fast")
    with (
        skerry.load(tmp_path / "model.gguf", device="cuda") as ours,
        skerry.load(tmp_path / "model.gguf", device="cpu", backend="torch") as reference,
    ):
        assert_close(ours.logits(TOKENS), reference.logits(TOKENS), MODEL)
