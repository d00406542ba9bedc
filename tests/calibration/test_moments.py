import numpy as np
import pytest
import torch

from skerry.backends.cpu.recording.watching import ProductInput
from skerry.engine.predictions import Prediction, log_softmax
from skerry.formats import FORMATS, dequantize
from skerry.quantization import stages
from skerry.quantization.calibration.moments import Moments, MomentSums
from skerry.quantization.calibration.quick import QuickWeights
from skerry.quantization.rounding import Metric, round_matrix
from skerry.quantization.stages import Workers, predictions, stages_of, steps_of
from skerry.weights import Weight
from tests.calibration.support import TOKENS
from tests.models import running
from tests.models.running import assert_same_logits, load
from tests.tiny import reference_logits


@pytest.mark.parametrize("variant", ["granite", "kimi-linear", "qwen4-exp"])
def test_stage_after_stage_gives_transformers_logits(tiny, variant):
    (step,), state = steps_of([running.TOKENS[:7], running.TOKENS]), None
    for stage in stages_of(load(tiny(variant).folder).decoder):
        with stage.running({}, 1, lambda seen: None) as run:
            state = run(step, state)
    assert_same_logits(state, np.concatenate([tiny(variant).logits[:7], tiny(variant).logits]))


def test_steps_hold_every_sequence_once_within_their_limits():
    rng = np.random.default_rng(0)
    sequences = [[index] * int(rng.choice([1, 1, 1, 65, 300, 512])) for index in range(60)] + [[0]] * 70
    steps = steps_of(sequences)
    assert [chunk.tokens for step in steps for chunk in step] == sequences
    for step in steps:
        pages = [page for chunk in step for page in chunk.pages]
        assert sum(len(chunk.tokens) for chunk in step) <= 512
        assert len(set(pages)) == len(pages) <= 40
        assert len({chunk.slot for chunk in step}) == len(step) <= 32


def test_each_experts_moment_is_that_of_its_inputs_in_transformers_times_the_routers_weight(tiny, pool):
    reference, seen = tiny("mixtral").reference, []
    experts = reference.model.layers[0].mlp.experts
    with torch.no_grad(), experts.register_forward_pre_hook(lambda module, given: seen.append(given)):
        for tokens in TOKENS:
            reference_logits(reference, tokens)
    x, chosen, shares = map(torch.cat, zip(*seen, strict=True))
    embedding, block, *_ = stages_of(load(tiny("mixtral").folder).decoder)
    sums = MomentSums(pool)
    with embedding.running({}, 1) as embed, block.running({}, 1, sums.watch) as run:
        for step in steps_of(TOKENS[:1]) + steps_of(TOKENS[1:]):
            sums.end_step(np.ones(len(run(step, embed(step, None))), np.float32))
    moments, own = Moments(dict(sums.stored())), block.decoder.blocks[0].feedforward.experts
    assert moments.site(own.gate.weight) == moments.site(own.up.weight) != moments.site(own.down.weight)
    for expert, fused in enumerate(experts.gate_up_proj.detach()):
        tokens, ranks = torch.where(chosen == expert)
        gate, up = (x[tokens] @ fused.T).chunk(2, -1)
        for linear, inputs in ((own.gate, x[tokens]), (own.down, torch.nn.functional.silu(gate) * up)):
            weighted = (inputs * shares[tokens, ranks, None]).numpy()
            expected = weighted.T @ weighted
            assert np.linalg.norm(moments.summed(linear.weight, expert) - expected) < 0.01 * np.linalg.norm(expected)
            assert moments.counts(linear.weight)[expert] == len(tokens)
            np.testing.assert_allclose(moments.peaks(linear.weight)[expert], inputs.abs().amax(0), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("tokens", [0, 1, 10])
def test_an_expert_that_saw_almost_nothing_rounds_no_worse_than_plainly(pool, tokens, is_shared):
    rng, format = np.random.default_rng(tokens), FORMATS["Q4_0"]
    weight, mixing = Weight("w", "w", "expert", 0, (3, 64, 160), ()), rng.normal(size=(160, 160)).astype("f4")
    mixing = mixing * np.geomspace(1, 0.05, 160, dtype="f4")[:, None]
    matrices = np.repeat([0, 1, 2], [800, tokens, 800])
    x, rows = rng.normal(size=(len(matrices), 160)).astype("f4") @ mixing, np.arange(len(matrices))
    sums = MomentSums(pool)
    sums.watch(ProductInput((weight,), x, is_shared, rows, matrices, rows, np.ones(len(x), "f4")))
    sums.end_step(np.ones(len(x), "f4"))
    values, metric = rng.normal(size=(512, 160)).astype("f4"), Metric(Moments(dict(sums.stored())).moment(weight, 1))
    plain, calibrated = (
        np.square((dequantize(format, round_matrix(values, format, each)) - values) @ mixing.T).sum()
        for each in (None, metric)
    )
    assert calibrated < (0.7 if is_shared else 1) * plain


def test_a_probe_is_rounded_as_the_error_that_allocation_compares_it_with(tiny, pool):
    decoder, format = load(tiny("llama").folder).decoder, FORMATS["Q4_0"]
    weight = decoder.blocks[0].feedforward.projections.down.weight
    probed = QuickWeights(decoder, Workers(pool, 2, False)).in_memory(weight, format)
    np.testing.assert_array_equal(probed.parts[0].rows(0, weight.shape[0]), round_matrix(weight.floats(), format, None))


def test_divergence_is_torchs():
    theirs, ours = np.random.default_rng(0).normal(0, 3, (2, 9, 500)).astype("f4")
    logarithms = [torch.tensor(logits).double().log_softmax(-1) for logits in (ours, theirs)]
    expected = torch.nn.functional.kl_div(*logarithms, reduction="none", log_target=True).sum(-1)
    found = [Prediction(log_softmax(a)).divergence(log_softmax(b)) for a, b in zip(theirs, ours, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_the_head_takes_few_tokens_at_a_time_and_predicts_the_same(tiny, monkeypatch):
    decoder, sizes = load(tiny("granite").folder).decoder, []
    state = np.random.default_rng(0).normal(size=(50, decoder.state_width)).astype("f4")
    monkeypatch.setattr(stages, "_LOGITS_BYTES", 4 * decoder.vocabulary * 16)
    with stages_of(decoder)[-1].running({}, 1) as head:
        whole = list(map(log_softmax, head(steps_of([TOKENS[0][:50]])[0], state)))
        rows = list(predictions(lambda step, x: sizes.append(len(x)) or head(step, x), state, decoder.vocabulary))
    assert sizes == [16, 16, 16, 2]
    np.testing.assert_array_equal(rows, whole)


def test_a_correlation_that_rounding_errors_take_past_one_keeps_its_sign(pool):
    weight, rows = Weight("w", "w", "mlp", 0, (4, 32), ()), np.arange(8)
    sums = MomentSums(pool)
    sums.watch(ProductInput((weight,), np.ones((8, 32), "f4"), True, rows, rows * 0, rows, np.ones(8, "f4")))
    sums.end_step(np.ones(8, "f4"))
    sums._sites[weight,].strips[0][0, 0, 1] = 8e-4  # as a long sum in float32 may be off
    np.testing.assert_allclose(Moments(dict(sums.stored())).summed(weight, 0), 8, rtol=1e-3)
