"""What tensors are called in each kind of file."""

from dataclasses import dataclass
from typing import get_args

from skerry.errors import check_literal
from skerry.weights import Role


@dataclass(frozen=True)
class Half:
    """The first (0) or second (1) half of each expert's rows, in a tensor that fuses gate and up."""

    tensor: str
    index: int


@dataclass(frozen=True)
class Name:
    """A module's names, without a block's prefix and without `.weight` or `.bias`.

    `also` lists other ways in which Hugging Face files store its weight, suffix included. One with `{expert}` in it
    is a tensor for each expert. A tensor that has no suffix in one kind of file is named in full in both, and is asked
    for with an empty suffix.
    """

    huggingface: str
    gguf: str
    role: Role
    also: tuple[str | Half, ...] = ()
    aliases: tuple[str, ...] = ()  # other Hugging Face names of the module
    gguf_also: tuple[str | Half, ...] = ()  # as `also`, for GGUF files
    each_expert: str | None = None  # the name that readers of quantized folders want, with `{expert}` in it

    def __post_init__(self) -> None:
        check_literal(f"The role of {self.huggingface}", self.role, get_args(Role))


@dataclass(frozen=True)
class FeedforwardNames:
    gate: Name
    up: Name
    down: Name


EMBEDDING = Name("model.embed_tokens", "token_embd", "embedding")
HEAD_NORM = Name("model.norm", "output_norm", "norm")
HEAD = Name("lm_head", "output", "head")

ATTENTION_NORM = Name("input_layernorm", "attn_norm", "norm")
QUERY = Name("self_attn.q_proj", "attn_q", "attention")
KEY = Name("self_attn.k_proj", "attn_k", "attention")
VALUE = Name("self_attn.v_proj", "attn_v", "attention")
QUERY_KEY_VALUE = Name("self_attn.qkv_proj", "attn_qkv", "attention")  # only in GGUF
ATTENTION_OUTPUT = Name("self_attn.o_proj", "attn_output", "attention")
QUERY_NORM = Name("self_attn.q_norm", "attn_q_norm", "norm")
KEY_NORM = Name("self_attn.k_norm", "attn_k_norm", "norm")
SINKS = Name("self_attn.sinks", "attn_sinks.weight", "attention")

FEEDFORWARD_NORM = Name("post_attention_layernorm", "ffn_norm", "norm")
POST_ATTENTION_NORM = Name("post_attention_layernorm", "post_attention_norm", "norm")  # the same, in other GGUFs


def expert_names(
    module: str,
    *aliases: str,
    gate_up: str = "experts.gate_up_proj.weight",
    down: str = "experts.down_proj.weight",
    published_numbered: bool = False,
) -> FeedforwardNames:
    """The experts in `module`: fused under the given names or under transformers' own, or stored one by one."""
    modules = (module, *aliases)

    def name(part: str, numbered: str, *fused: str | Half, gguf_fused: tuple[Half, ...] = ()) -> Name:
        one_by_one = (f"{m}.experts.{{expert}}.{way}.weight" for m in modules for way in (f"{part}_proj", numbered))
        # The first files of Mixtral have a tensor for each expert.
        in_gguf: tuple[str | Half, ...] = (*gguf_fused, f"ffn_{part}.{{expert}}.weight")
        each = f"{module}.experts.{{expert}}.{numbered if published_numbered else f'{part}_proj'}"
        also = (*fused, *one_by_one)
        return Name(f"{module}.experts.{part}_proj", f"ffn_{part}_exps", "expert", also, (), in_gguf, each)

    def half(part: str, numbered: str, index: int) -> Name:
        fused = (Half(f"{m}.{tensor}", index) for m in modules for tensor in (gate_up, "experts.gate_up_proj"))
        return name(part, numbered, *fused, gguf_fused=(Half("ffn_gate_up_exps.weight", index),))

    return FeedforwardNames(
        half("gate", "w1", 0),
        half("up", "w3", 1),
        name("down", "w2", *(f"{m}.{tensor}" for m in modules for tensor in (down, "experts.down_proj"))),
    )


def mlp_names(module: str, *aliases: str, gguf_ending: str = "", role: Role = "mlp") -> FeedforwardNames:
    def name(part: str) -> Name:
        others = tuple(f"{alias}.{part}_proj" for alias in aliases)
        return Name(f"{module}.{part}_proj", f"ffn_{part}{gguf_ending}", role, aliases=others)

    return FeedforwardNames(name("gate"), name("up"), name("down"))


def shared_expert_names(module: str, *aliases: str) -> FeedforwardNames:
    return mlp_names(module, *aliases, gguf_ending="_shexp", role="shared_expert")


MLP = mlp_names("mlp")
ROUTER = Name("mlp.gate", "ffn_gate_inp", "router")
ROUTER_BIAS = Name("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", "router")
EXPERTS = expert_names("mlp")
SHARED_EXPERTS = shared_expert_names("mlp.shared_experts")

# Qwen's shared expert, and the gate on its output.
GATED_SHARED_EXPERT = shared_expert_names("mlp.shared_expert")
SHARED_EXPERT_GATE = Name("mlp.shared_expert_gate", "ffn_gate_inp_shexp", "router")

# Mixtral's block, which transformers renames as it loads.
SPARSE_ROUTER = Name("block_sparse_moe.gate", "ffn_gate_inp", "router", aliases=("mlp.gate",))
SPARSE_EXPERTS = expert_names("block_sparse_moe", "mlp", published_numbered=True)
