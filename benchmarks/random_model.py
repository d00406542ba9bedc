"""Write a GGUF file with a few random layers in the true shape of a large model, for benchmarks.speed to time.

    python -m benchmarks.random_model qwen3-30b-a3b out.gguf [--layers 4] [--scheme Q4_K_M]

It has the model's whole vocabulary, so the head takes a larger share of decoding than it does in the real model.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks import argument_parser
from skerry.checkpoints.gguf_writer import PlannedTensor, write_gguf
from skerry.formats import F32, MXFP4, Format
from skerry.models.model import Model, _read_config
from skerry.planning import plan_formats
from skerry.quantization.encoder import Encoder
from skerry.rules import Match, Rule
from skerry.weights import Weight

# From each model's config.json. A key that is left out has transformers' default.
SHAPES = {
    "granite-1b-a400m": {
        "model_type": "granitemoe", "vocab_size": 49155, "hidden_size": 1024, "intermediate_size": 512,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 1e6,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
    "kimi-linear-48b-a3b": {
        "model_type": "kimi_linear", "vocab_size": 163840, "hidden_size": 2304, "intermediate_size": 9216,
        "num_attention_heads": 32, "num_key_value_heads": 32, "kv_lora_rank": 512, "q_lora_rank": None,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "mla_use_nope": True,
        "num_experts": 256, "num_experts_per_token": 8, "num_shared_experts": 1, "moe_intermediate_size": 1024,
        "first_k_dense_replace": 1, "routed_scaling_factor": 2.446, "moe_renormalize": True,
        "linear_attn_config": {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4},
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2", "vocab_size": 102400, "hidden_size": 2048, "intermediate_size": 10944,
        "num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "q_lora_rank": None,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 1,
        "n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "moe_intermediate_size": 1408,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "num_local_experts": 32, "num_experts_per_tok": 4,
    },
}  # fmt: skip
DISTINCT_ROWS = 2048


def config_of(shape: str, layers: int) -> dict:
    config = SHAPES[shape] | {"num_hidden_layers": layers, "max_position_embeddings": 65536}
    if mixing := config.get("linear_attn_config"):  # every fourth layer has latent attention; they count from 1
        numbers = range(1, layers + 1)
        kinds = {"full_attn_layers": [n for n in numbers if n % 4 == 0], "kda_layers": [n for n in numbers if n % 4]}
        config["linear_attn_config"] = mixing | kinds
    return config


def random_rows(weight: Weight, format: Format, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The embedding outweighs what the blocks add to it, so that tokens differ and spread over the experts."""
    rows, columns = math.prod(weight.shape[:-1]), weight.shape[-1]
    values = rng.standard_normal((min(rows, DISTINCT_ROWS), columns), np.float32)
    if weight.role == "norm":
        values = 1 + values / 10
    elif weight.gguf_name.endswith("ssm_a"):  # rates of decay
        values = -np.abs(values)
    elif weight.role != "embedding":
        values *= 0.3 / math.sqrt(columns)
    if format is MXFP4:  # which Skerry does not encode
        stored = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4)
    else:
        stored = Encoder(F32, format)(values.view(np.uint8))
    for first in range(0, rows, len(stored)):
        yield stored[rng.permutation(len(stored))[: rows - first]]


def write_random_model(config: dict, out: Path, scheme: str) -> None:
    model, rng = Model(None, *_read_config(config, config["model_type"])), np.random.default_rng(0)
    if model.architecture == "gpt_oss":  # its experts are published in MXFP4, and stay so in every scheme
        model.quantization_rules = lambda _: [Rule(Match(gguf_name="*_exps.weight"), MXFP4)]
    tensors = [
        PlannedTensor(weight.gguf_name, format, weight.shape, functools.partial(random_rows, weight, format, rng))
        for weight, format in plan_formats(model, scheme).items()
    ]
    for name, values in model.gguf_extra_tensors().items():
        tensors.append(PlannedTensor(name, F32, values.shape, functools.partial(iter, [values.view(np.uint8)])))
    no_tokenizer = {"tokenizer.ggml.model": gguf.GGUFValue("none", gguf.GGUFValueType.STRING)}
    write_gguf(out, model.gguf_metadata() | no_tokenizer, tensors, force=False)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--scheme", default="Q4_K_M")
    arguments = parser.parse_args()
    write_random_model(config_of(arguments.shape, arguments.layers), arguments.out, arguments.scheme)


if __name__ == "__main__":
    main()
