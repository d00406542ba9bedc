"""What an architecture's file declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from skerry.layers.decoder import Decoder
from skerry.models.settings import Setting, Settings
from skerry.rules import Rule

if TYPE_CHECKING:
    from skerry.models.builder import Builder


@dataclass(frozen=True)
class Architecture:
    model_type: str  # in config.json
    gguf_name: str  # general.architecture
    build: Callable[["Builder"], Decoder]
    config_defaults: Mapping[Setting[Any], Any]  # what transformers assumes for keys that config.json leaves out
    gguf_defaults: Mapping[Setting[Any], Any] = field(default_factory=dict)  # likewise for a GGUF header
    aliases: tuple[str, ...] = ()  # other model types, among them wrappers that keep this model in `text_config`
    # Where architectures share a GGUF name, tells this one's files from those of the one that has no such test.
    claims_gguf: Callable[[Settings], bool] | None = None
    skipped: tuple[str, ...] = ()  # regular expressions that match the start of tensor names, in either kind of file
    quantization_rules: Callable[[str], Sequence[Rule]] | None = None  # for a scheme; they come before its mix

    zero_centred_norms: bool = False  # whether Hugging Face files store a norm's weight less 1
    partial_rotation: bool = False  # whether partial_rotary_factor applies
    experts_stay_fused: bool = False  # whether transformers lacks a way to load its experts one by one
    interleaves_experts: bool = False  # whether the rows of their gates and up projections alternate
    gguf_interleaves: bool = False  # whether llama.cpp's converter reorders query and key rows into interleaved pairs
    gguf_divides_frequencies: bool = False  # whether llama.cpp reads rope_freqs.weight
    gguf_has_windows: bool = False  # whether llama.cpp reads attention.sliding_window

    def __post_init__(self) -> None:
        for name in ("config_defaults", "gguf_defaults"):  # architectures are shared by every model in the process
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
