"""Indexed attention against transformers' own module."""

from dataclasses import replace

import numpy as np
import pytest

from skerry.cache.layout import IndexKeys, KeysAndValues
from skerry.executor import Chunk
from skerry.layers.indexed_attention import IndexedAttention
from skerry.ops import Heads, Linear, Norm, Rotation
from skerry.ops.attention import Index
from tests.cpu.harness import Recorded, assert_close
from tests.cpu.stepping import LENGTHS, in_steps, on_torch

WIDTH, HEAD_SIZE, INDEX_SIZE = 48, 40, 24
# tokens in a block, blocks: the first budget spans sections, and the second's blocks straddle pages
BUDGETS = [(4, 70), (3, 5)]


class Case:
    def __init__(self, store, rng, block_tokens, blocks):
        torch, modeling = map(pytest.importorskip, ("torch", "transformers.models.qwen4_exp.modeling_qwen4_exp"))
        config = modeling.Qwen4ExpTextConfig(
            hidden_size=WIDTH,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=HEAD_SIZE,
            indexer_n_heads=8,
            indexer_kv_heads=1,
            indexer_head_dim=INDEX_SIZE,
            indexer_budget=block_tokens * blocks,
            indexer_compress_ratio=block_tokens,
            rope_parameters={"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
            attn_implementation="eager",
        )
        module = modeling.Qwen4ExpTextAttention(config, 0).eval().requires_grad_(False)
        for parameter in module.parameters():
            parameter.copy_(torch.from_numpy(rng.normal(0, 0.2, parameter.shape)))
        rotation = Rotation(tuple(300.0 ** (-np.arange(10) / 10)), False)

        def expected(x):
            turns = torch.from_numpy(rotation.table(np.arange(len(x)))).repeat(1, 1, 2)[None].unbind(2)
            return module(torch.from_numpy(x)[None], turns, torch.arange(len(x) + 1)[None])[0][0].numpy()

        def norms(*modules):
            return [Norm(store.floats(1 + norm.weight.numpy()), norm.eps) for norm in modules]

        def linears(*weights):
            return [Linear(store.floats(weight.numpy())) for weight in weights]

        cache, indexer = KeysAndValues(0, 2, HEAD_SIZE, index=IndexKeys(0, INDEX_SIZE)), module.indexer
        self.layer = IndexedAttention(
            *linears(*(part.weight for part in (module.q_proj, module.k_proj, module.v_proj, module.o_proj))),
            Heads(6, cache, rotation, module.scaling, *norms(module.q_norm, module.k_norm)),
            *linears(*indexer.index_qk_proj.weight.split(8 * INDEX_SIZE)),
            Index(block_tokens, blocks, *norms(indexer.q_layernorm, indexer.k_layernorm)),
        )
        self.sequences = [[rng.standard_normal((length, WIDTH), np.float32)] for length in LENGTHS]
        self.expected = [expected(x) for (x,) in self.sequences]

    def record(self, isa, threads):
        return Recorded(isa, self.layer.forward, [WIDTH], [self.layer.heads], threads)


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_indexed_attention_is_right_and_the_same_bits_in_any_step(isa, budget, store, rng):
    case = Case(store, rng, *budget)
    alone, stepped = case.record(isa, threads=1), in_steps(case.record(isa, threads=3), case.sequences, rng)
    for (x,), outputs, expected in zip(case.sequences, stepped, case.expected, strict=True):
        assert_close(outputs, expected, 5e-3)
        np.testing.assert_array_equal(outputs, alone(x))
    # A sequence may be taken up again from inside a block that was finished.
    np.testing.assert_array_equal(alone(x[50:], chunks=[Chunk([0] * 20, 50, range(16), 0)]), outputs[50:])


@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_indexed_attention_on_the_torch_backend(budget, store, rng):
    case = Case(store, rng, *budget)
    stepped = in_steps(on_torch(case.layer.forward), case.sequences, rng)
    for outputs, expected in zip(stepped, case.expected, strict=True):
        assert_close(outputs, expected, 5e-3)


def test_both_backends_give_ties_to_the_earlier_block(isa, store, rng):
    case = Case(store, rng, *BUDGETS[1])
    case.layer = replace(case.layer, index_key=Linear(store.floats(np.zeros((INDEX_SIZE, WIDTH)))))
    expected, _ = in_steps(on_torch(case.layer.forward), case.sequences, rng)
    assert_close(case.record(isa, threads=1)(*case.sequences[0]), expected, 5e-3)
