"""What each of KTransformers' operators and kernels means for a plan."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from skerry.errors import SkerryError, did_you_mean

Kind = Literal["plain", "linear", "experts", "block of CPU experts", "model"]

# A plain operator computes what the module that it replaces does, so all that it gives is devices and dumps.
_OPERATORS: Mapping[Kind, str] = MappingProxyType(
    {
        "linear": "KTransformersLinear KTransformersLinearW8A8A2",
        "experts": """KTransformersExperts KTransformersExpertsV2 KTransformersExpertsW8A8 KGlm4Experts
            KSmallthinkerExperts KExpertsCPUW8A8""",
        "block of CPU experts": "KQwen3MoeSparseMoeBlockW8A8",
        "model": "KDeepseekV2Model KQwen2MoeModel KQwen3MoeModel KLlamaModel",
        "plain": """
            RotaryEmbedding RotaryEmbeddingV2 RotaryEmbeddingV3 RotaryEmbeddingV4 YarnRotaryEmbedding
            YarnRotaryEmbeddingV3 KQwen3MoeRotaryEmbedding KGlm4MoeRotaryEmbedding KSmallthinkerRotaryEmbedding

            KDeepseekV2Attention KDeepseekV2AttentionW8A8A2 KDeepseekV2AttentionW8A8A2Serve flashinfer_attn
            deepseek_torch_attn KLlamaAttention KQwen2MoeAttention KQwen3MoeAttention KQwen3MoeAttentionIPEXLLM
            KQwen3MoeAttentionW8A8A2Serve KQwen3NextAttention KQwen3NextGatedDeltaNet KGlm4MoeAttention
            KSmallthinkerAttention

            RMSNorm DeepseekV3RMSNormTorch KDeepseekRMSNormIPEXLLM KDeepseekV3RMSNormW8A8 KQwen2MoeRMSNorm
            KQwen3MoeRMSNorm KQwen3MoeRMSNormW8A8 KQwen3FinalRMSNormNPU KQwen3NextRMSNorm KGlm4MoeRMSNorm
            KSmallthinkerRMSNorm

            kDeepseekV3MLP KDeepseekV3MLPW8A8A2V1 KDeepseekV3MLPW8A8A2V2 KQwen2MoeMLP KQwen3MoeMLPW8A8A2 KGlm4MoeMLP
            KSmallthinkerDenseMlpBlock

            KMoEGate KMoEGateIPEXLLM KMoEGateQwen2Moe KDeepseekV3GateA2

            KDeepseekV2MoE KDeepseekV3MoE KDeepseekV3MoEV2 KDeepseekV3MoEW8A8 KMistralSparseMoEBlock
            KQwen2MoeSparseMoeBlock KQwen2MoeSparseMoeBlockV2 KQwen3MoeSparseMoeBlock KQwen3MoeSparseMoeBlockV2
            KQwen3NextSparseMoeBlockV2 KGlm4MoeMoE KSmallthinkerMoeBlock
        """,
    }
)
_KINDS = MappingProxyType({name: kind for kind, names in _OPERATORS.items() for name in names.split()})

MARLIN, IPEX = "by num_bits and group_size", "by precision"
# For each kind of operator, the format of each kernel; None keeps what is stored. The first is the default.
KERNELS: Mapping[Kind, Mapping[str, str | None]] = MappingProxyType(
    {
        "linear": {
            "KLinearMarlin": MARLIN,
            "VLinearMarlin": MARLIN,
            "KLinearTorch": None,
            "KLinearCPUInfer": None,
            "KLinearTorchW8A8A2": "W8A8",
            "KLinearFP8": "FP8",
            "KLinearQ8": "Q8_0",
            "KLinearIPEXLLM": IPEX,
        },
        "experts": {
            "KExpertsCPU": None,
            "KExpertsCPUW8A8": None,  # despite its name, it runs the GGUF file's experts
            "KSFTExpertsCPU": None,
            "KExpertsTorch": None,
            "KExpertsMarlin": "W4A16_G64",
        },
    }
)
IPEX_FORMATS = MappingProxyType(
    {"sym_int4": "Q4_0", "asym_int4": "Q4_1", "sym_int5": "Q5_0", "asym_int5": "Q5_1", "sym_int8": "Q8_0"}
)


def operator_kind(path: str) -> Kind:
    name = path.rpartition(".")[2]
    if path == "default":
        return "plain"
    if path.startswith("ktransformers.") and name in _KINDS:
        return _KINDS[name]
    hint = "" if name in _KINDS else did_you_mean(name, (*_KINDS, "default"))
    raise SkerryError(
        f"Skerry cannot honour the operator {path[:200]}: it has no counterpart here, and no class is imported."
        f"{hint} With `class: default`, the module computes what the model's authors wrote."
    )
