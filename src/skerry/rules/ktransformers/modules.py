"""A model as the tree of torch modules that KTransformers would walk, worked out from its weights' names."""

import re
from dataclasses import dataclass, field
from types import MappingProxyType

from skerry.rules.spellings import HEAD, expert_modules, fused_modules, module_of, tied_head
from skerry.rules.subject import Subject
from skerry.weights import Weight

_TORCH_CLASSES = MappingProxyType(
    {"Linear": "linear", "Embedding": "embedding", "ModuleList": "list", "Conv1d": "convolution"}
)
# A model's own classes are its name and one of these.
_ENDINGS = MappingProxyType(
    {
        **dict.fromkeys(("MoE", "SparseMoeBlock", "MoeBlock"), "moe"),
        **dict.fromkeys(("MLP", "BlockSparseTop2MLP"), "mlp"),
        **dict.fromkeys(("MoEGate", "TopkRouter", "TopKRouter"), "gate"),
        "RMSNorm": "norm",
        "RMSNormGated": "gated norm",
        "Attention": "attention",
        "GatedDeltaNet": "delta",
        "Experts": "list",
        "DecoderLayer": "layer",
        "Model": "model",
        "ForCausalLM": "root",
    }
)
_KINDS = (
    (r"", "root"),
    (r"model", "model"),
    (r".*\.(layers|experts)", "list"),
    (r".*\.layers\.[0-9]+", "layer"),
    (r".*\.self_attn", "attention"),
    (r".*\.linear_attn", "delta"),
    (r".*\.linear_attn\.norm", "gated norm"),
    (r".*conv1d", "convolution"),
    (r".*\.rotary_emb", "rotary"),
    (r".*\.(experts\.[0-9]+|shared_experts?|mlp)", "mlp"),
)
_KIND_OF_NAME = re.compile("|".join(f"(?P<k{index}>{pattern})" for index, (pattern, _) in enumerate(_KINDS)))
_OWN_ROUTER_CLASS = ("deepseek", "glm4moe", "kimilinear", "gptoss")  # elsewhere a router is a plain Linear
_SAME_FILES = MappingProxyType({"deepseekv2": "deepseek", "deepseekv3": "deepseek"})  # GGUF does not tell them apart


@dataclass(eq=False)
class Module:
    name: str
    kind: str
    weights: list[Weight] = field(default_factory=list)  # its own; stacked experts belong to each expert's module
    children: list["Module"] = field(default_factory=list)


class ModuleTree:
    def __init__(self, model: Subject) -> None:
        self._family = _family(model.architecture.replace("_", ""))
        self.root = Module("", "root")
        self.modules = {"": self.root}
        weights = model.decoder.weights
        for weight in weights:
            fused = [whole for whole, _ in fused_modules(module_of(weight), model.architecture)]
            for name in expert_modules(weight) or fused or [module_of(weight)]:
                self._add(name, weight)
        if table := tied_head(weights):
            self._add(HEAD, table)
        for name, module in list(self.modules.items()):
            if module.kind in ("attention", "model"):
                self._module(f"{name}.rotary_emb")
            elif name.endswith(".experts"):
                self.modules[name.removesuffix(".experts")].kind = "moe"

    def kinds_of(self, class_path: str) -> set[str]:
        """The kinds of this model's modules that are instances of the class."""
        name = class_path.rpartition(".")[2]
        if class_path.startswith("torch."):
            return (
                {module.kind for module in self.modules.values()}
                if name == "Module"
                else {_TORCH_CLASSES.get(name, "")}
            )
        if name.endswith("RotaryEmbedding"):  # their models borrow each other's
            return {"rotary"}
        return {
            kind
            for ending, kind in _ENDINGS.items()
            if name.endswith(ending) and _family(name.removesuffix(ending).lower() or "deepseek") == self._family
        }

    def _add(self, name: str, weight: Weight) -> None:
        module = self._module(name)
        module.weights.append(weight)
        if module.kind == "other" and weight.name.endswith(".weight"):
            own_class = weight.role == "router" and self._family in _OWN_ROUTER_CLASS
            is_table = weight.role in ("embedding", "ngrams") and name != HEAD
            module.kind = (
                "norm" if weight.role == "norm" else "embedding" if is_table else "gate" if own_class else "linear"
            )

    def _module(self, name: str) -> Module:
        if name not in self.modules:
            found = _KIND_OF_NAME.fullmatch(name)
            self.modules[name] = Module(
                name, _KINDS[int(found.lastgroup[1:])][1] if found and found.lastgroup else "other"
            )
            self._module(name.rpartition(".")[0]).children.append(self.modules[name])
        return self.modules[name]


def _family(name: str) -> str:
    return _SAME_FILES.get(name, name)
