import numpy as np
import pytest

from skerry.formats import GroupedScheme
from skerry.layers.rebuilding import with_weights
from skerry.quantization.calibration.smoothing import smoothed
from skerry.quantization.exports import Recipe
from tests.models.running import assert_same_logits, load
from tests.quantization.exporting import ARCHITECTURES, logits, output_for, rule


def uneven_peaks(weight):
    peaks = np.exp(2 * np.random.default_rng(0).normal(size=weight.shape[-1])).astype(np.float32)
    peaks[0] = 0
    return peaks


def smoothed_for(output, rules=()):
    plan = output.plan(rules)
    return plan, smoothed(output.model, {w: uneven_peaks(w) for w in plan if isinstance(plan[w], GroupedScheme)})


@pytest.mark.parametrize("variant", ARCHITECTURES)
def test_the_smoothed_model_is_the_same_model(tiny, tmp_path, variant):
    output = output_for(tiny(variant).folder, tmp_path, "W8A8")
    decoder, (_, smoothing) = output.model.decoder, smoothed_for(output)
    assert_same_logits(logits(with_weights(decoder, smoothing.weights)), tiny(variant).logits[:24])
    after_norms = ("gate_proj", "up_proj", ".gate", "shared_expert_gate", "router", "router.layer")
    for weight in decoder.weights:
        if weight.name.removesuffix(".weight").endswith(after_norms) and weight.name.endswith(".weight"):
            assert np.ptp(np.log(smoothing.factors[weight])) > 2, weight.name


@pytest.mark.parametrize("variant", ["qwen3-next", "qwen4-exp", "granite", "qwen3-next-no-attention-wide-values"])
def test_a_folder_holds_what_smoothing_changed(tiny, tmp_path, variant):
    """Among them norms that are stored as 1 + w, and fused tensors that stay unquantized."""
    output = output_for(tiny(variant).folder, tmp_path, "W8A8")
    plan, smoothing = smoothed_for(output, [rule("BF16", role="expert", layers=[0])])
    weights = dict(smoothing.weights)
    weights |= {w: output.encoded(weights.get(w, w), f) for w, f in plan.items() if isinstance(f, GroupedScheme)}
    assert output.write(weights, Recipe(None), 1, lambda amount: None).size == output.size(plan, Recipe(None))
    for old, new in zip(output.model.decoder.weights, load(tmp_path).decoder.weights, strict=True):
        is_rounded = new.format.name == "BF16" and old.role != "norm"
        np.testing.assert_allclose(
            new.floats(), weights.get(old, old).floats(), 2**-8 * is_rounded, 1e-6, err_msg=old.name
        )


@pytest.mark.parametrize("is_static", [False, True])
def test_inputs_end_up_as_uneven_as_the_columns_or_less_under_a_static_scale(tiny, is_static):
    model = load(tiny("llama").folder)
    down = model.decoder.blocks[0].feedforward.projections.down.weight
    peaks = uneven_peaks(down) ** 0.5
    smoothing = smoothed(model, {down: peaks}, {down} if is_static else ())
    inputs, columns = peaks / smoothing.factors[down], abs(smoothing.weights[down].floats()).max(0)
    ratios = (inputs ** (3 if is_static else 1) / columns)[1:]
    np.testing.assert_allclose(ratios, ratios[0], 1e-4)
    assert {weight.name.split(".")[-2] for weight in smoothing.weights} == {"up_proj", "down_proj"}
