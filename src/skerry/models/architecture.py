"""What an architecture's file declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from skerry.layers.decoder import Decoder
from skerry.models.builder import Builder
from skerry.models.settings import Setting


@dataclass(frozen=True)
class Architecture:
    model_type: str  # in config.json
    gguf_name: str  # general.architecture
    build: Callable[[Builder], Decoder]
    config_defaults: Mapping[Setting[Any], Any]  # what transformers assumes for keys that config.json leaves out
    gguf_interleaves: bool  # whether llama.cpp's converter reorders query and key rows into interleaved pairs
