"""Moonshot's `tiktoken.model`, a list of byte strings and their ranks, as a pipeline of the `tokenizers` library."""

import base64
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models

from skerry.text import pretokenizers
from skerry.text.description import check_spellings
from skerry.text.merges import LONGEST_PIECE, every_split
from skerry.text.tokenizer import BYTE_OF_CHARACTER

FILE = "tiktoken.model"
_RESERVED = 256  # special tokens after the ranks


def is_moonshots(settings: Mapping[str, Any]) -> bool:
    """The file does not say how to split text into words. That is in the class that tokenizer_config.json names."""
    return settings.get("tokenizer_class") == "TikTokenTokenizer" or "TikTokenTokenizer" in str(
        settings.get("auto_map")
    )


def build_pipeline(text: str, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    vocabulary = _vocabulary(text)
    merges = every_split(sorted(vocabulary, key=vocabulary.__getitem__), vocabulary)
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    kind = pretokenizers.named("kimi-k2")
    assert kind is not None
    pipeline.pre_tokenizer, pipeline.decoder = kind.build(), decoders.ByteLevel()

    declared = {int(token): entry for token, entry in (settings.get("added_tokens_decoder") or {}).items()}
    ids = range(len(vocabulary), len(vocabulary) + _RESERVED)
    entries = [declared.get(token) or {"content": f"<|reserved_token_{token}|>"} for token in ids]
    check_spellings([each["content"] for each in entries])
    pipeline.add_tokens(
        [
            tokenizers.AddedToken(each["content"], special=each.get("special", True), normalized=False)
            for each in entries
        ]
    )
    if pipeline.token_to_id(entries[-1]["content"]) != ids[-1]:
        raise ValueError("a special token is declared twice, or is also an ordinary one")
    return pipeline


def _vocabulary(text: str) -> dict[str, int]:
    visible = {byte[0]: character for character, byte in BYTE_OF_CHARACTER.items()}
    fields = text.split()
    spellings = (base64.b64decode(field, validate=True).decode("latin-1").translate(visible) for field in fields[::2])
    vocabulary = dict(zip(spellings, map(int, fields[1::2]), strict=True))
    if sorted(vocabulary.values()) != list(range(len(fields) // 2)):
        raise ValueError("its ranks do not number its tokens from 0")
    if not vocabulary.keys() >= BYTE_OF_CHARACTER.keys():
        raise ValueError("it lacks a token for some byte")
    if max(map(len, vocabulary)) > LONGEST_PIECE:
        raise ValueError(f"it has a token of more than {LONGEST_PIECE} bytes")
    return vocabulary
