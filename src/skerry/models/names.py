"""What tensors are called in each kind of file."""

from dataclasses import dataclass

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
    is a tensor for each expert.
    """

    huggingface: str
    gguf: str
    role: Role
    also: tuple[str | Half, ...] = ()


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
ATTENTION_OUTPUT = Name("self_attn.o_proj", "attn_output", "attention")

FEEDFORWARD_NORM = Name("post_attention_layernorm", "ffn_norm", "norm")
MLP = FeedforwardNames(*(Name(f"mlp.{part}_proj", f"ffn_{part}", "mlp") for part in ("gate", "up", "down")))


def expert_names(
    module: str, gate_up: str = "experts.gate_up_proj", down: str = "experts.down_proj"
) -> FeedforwardNames:
    """The experts in `module`: fused under the given names or under transformers' own, or stored one by one."""

    def name(part: str, numbered: str, *fused: str | Half) -> Name:
        one_by_one = (f"{module}.experts.{{expert}}.{spelling}.weight" for spelling in (f"{part}_proj", numbered))
        return Name(f"{module}.experts.{part}_proj", f"ffn_{part}_exps", "expert", (*fused, *one_by_one))

    gates_and_ups = (f"{module}.{gate_up}", f"{module}.experts.gate_up_proj")
    return FeedforwardNames(
        name("gate", "w1", *(Half(tensor, 0) for tensor in gates_and_ups)),
        name("up", "w3", *(Half(tensor, 1) for tensor in gates_and_ups)),
        name("down", "w2", f"{module}.{down}", f"{module}.experts.down_proj"),
    )
