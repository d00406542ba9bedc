"""Writing a tiny model through an `Output`, and comparing what comes back."""

import numpy as np

from skerry.backends.torch.executor import TorchExecutor
from skerry.executor import Chunk
from skerry.formats import format_named
from skerry.quantization.exports import Recipe, checked_request, open_output
from skerry.rules import Match, Rule
from tests.models.running import LIMITS, TOKENS, load

PROMPT = TOKENS[:24]
ARCHITECTURES = (
    *("llama-biases", "granite", "qwen2", "qwen2-moe", "qwen3", "qwen3-moe", "mixtral", "olmoe", "glm4-moe"),
    *("minimax-m2", "gpt-oss", "deepseek-v2-lite", "deepseek-v3", "qwen3-next", "qwen3.5", "kimi-linear"),
    *("qwen4-exp", "qwen4-moe-two-tables"),
)


def rule(format, **match):
    return Rule(Match(**match), format_named(format))


def output_for(source, out, scheme=None, format=None, **options):
    return open_output(load(source), checked_request(out, scheme, format, **options))


def export(source, out, scheme=None, format=None, rules=(), **options):
    """The source and its rounded weights. The promised size and the progress are checked on the way."""
    output, recipe, steps = output_for(source, out, scheme, format, **options), Recipe(scheme, {"seed": 1}), []
    plan = output.plan(rules)
    weights = {weight: output.encoded(weight, format) for weight, format in plan.items()}
    written = output.write(weights, recipe, 1, steps.append)
    files = out.rglob("*") if out.is_dir() else out.parent.glob(f"{out.stem}*.gguf")
    assert output.size(plan, recipe) == written.size == sum(path.stat().st_size for path in files if path.is_file())
    assert sum(steps) == sum(weight.size for weight in plan)
    return output.model, weights


def assert_holds(path, model, weights):
    for old, new in zip(model.decoder.weights, load(path).decoder.weights, strict=True):
        expected = weights[old] if path.is_dir() else model.gguf_weight(old, weights[old])
        assert np.array_equal(new.floats(), expected.floats()), old.name


def logits(decoder):
    return TorchExecutor(decoder, LIMITS).run([Chunk(PROMPT, 0, (0,), len(PROMPT))])
