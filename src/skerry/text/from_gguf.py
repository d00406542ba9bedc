"""Reads the text side of a GGUF file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.reading import parse_json
from skerry.text import gguf_keys as keys
from skerry.text import pretokenizers
from skerry.text.description import build_pipeline, check_spellings
from skerry.text.gguf_keys import TokenType
from skerry.text.merges import LONGEST_PIECE, every_split, merge_pairs
from skerry.text.template import ChatTemplate
from skerry.text.text import END_SPELLINGS, Text, conventional_end_tokens
from skerry.text.tokenizer import Tokenizer, library_faults

_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}  # where a file does not say


def read_gguf(checkpoint: Checkpoint) -> Text:
    metadata = checkpoint.metadata
    with library_faults(f"The tokenizer in {checkpoint.path} is damaged"):
        tokens = list(metadata.get(keys.TOKENS, ()))
        ids = dict(_SENTENCEPIECE_IDS) if metadata.get(keys.MODEL) == "llama" and not _is_exact(metadata) else {}
        ids |= {role: metadata[key] for role, key in keys.NAMED_TOKENS.items() if key in metadata}
        named = {role: tokens[token] for role, token in ids.items() if 0 <= token < len(tokens)}

        unsupported = _unsupported(metadata) if tokens else None
        fault = (
            unsupported and f"{checkpoint.path} {unsupported}. For text, use the model's Hugging Face files instead."
        )
        tokenizer = Tokenizer(_pipeline(checkpoint, tokens, named), named) if tokens and not fault else None

        declared = [ids.get("eos_token"), *map(metadata.get, keys.TURN_ENDS), *metadata.get(keys.END_TOKENS, ())]
        ends = conventional_end_tokens(tokenizer) | {int(token) for token in declared if token is not None}
        sources = {
            key.removeprefix(keys.TEMPLATE).removeprefix(".") or "default": metadata[key]
            for key in metadata
            if (key == keys.TEMPLATE or key.startswith(keys.TEMPLATE + ".")) and isinstance(metadata[key], str)
        }
        sampling = {name: _as_written(metadata[key]) for name, key in keys.SAMPLING.items() if key in metadata}
    return Text(tokenizer, ChatTemplate(sources, named) if sources else None, frozenset(ends), sampling, fault)


def _as_written(number: float) -> float:
    """0.7 again, from the float32 nearest to it."""
    return number if isinstance(number, int) else float(str(np.float32(number)))


def _is_exact(metadata: Mapping[str, Any]) -> bool:
    return keys.PIPELINE in metadata or keys.WHOLE_JSON in metadata


def _unsupported(metadata: Mapping[str, Any]) -> str | None:
    model = metadata.get(keys.MODEL)
    if _is_exact(metadata) or model == "llama":
        return None
    if model != "gpt2":
        return f"has a tokenizer of the kind {model!r}, which Skerry does not support"
    for key in (keys.PRE, keys.MERGES):
        if key not in metadata:
            return f"does not say how to split text ({key} is missing)"
    if pretokenizers.named(metadata[keys.PRE]) is None:
        return f"has the pre-tokenizer {metadata[keys.PRE]!r}, which Skerry does not know"
    return None


def _pipeline(checkpoint: Checkpoint, tokens: list[str], named: Mapping[str, str]) -> tokenizers.Tokenizer:
    metadata = checkpoint.metadata
    if _is_exact(metadata):
        return build_pipeline(_description(checkpoint, tokens))

    check_spellings(tokens)
    types = _per_token(metadata, keys.TOKEN_TYPES, len(tokens), TokenType.NORMAL)
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    for token in np.flatnonzero(types == TokenType.UNUSED).tolist():
        if vocabulary.get(tokens[token]) == token:
            del vocabulary[tokens[token]]
    if metadata[keys.MODEL] == "llama":
        pipeline, adds_bos = _sentencepiece(metadata, vocabulary, types, named), True
    else:
        kind = pretokenizers.named(metadata[keys.PRE])
        assert kind is not None
        pipeline = tokenizers.Tokenizer(
            models.BPE(vocabulary, merge_pairs(metadata[keys.MERGES], vocabulary), ignore_merges=kind.whole_words)
        )
        pipeline.pre_tokenizer = kind.build()
        pipeline.decoder = decoders.ByteLevel()
        adds_bos = kind.adds_bos

    added = np.flatnonzero(np.isin(types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))).tolist()
    special = {tokens[token]: types[token] != TokenType.USER_DEFINED for token in added}
    # Some converters leave BOS and EOS as normal tokens, or the end of a turn as a user's.
    always = {named.get("bos_token"), named.get("eos_token"), *(END_SPELLINGS & special.keys())}
    special |= {spelling: True for spelling in always if spelling in vocabulary}
    pipeline.add_tokens(
        [tokenizers.AddedToken(spelling, special=bool(flag), normalized=False) for spelling, flag in special.items()]
    )

    wanted = {"bos_token": metadata.get(keys.ADD_BOS, adds_bos), "eos_token": metadata.get(keys.ADD_EOS, False)}
    frame = {role: vocabulary[named[role]] for role in wanted if wanted[role] and role in named}
    layout = [part for part in ("bos_token", "$A", "eos_token") if part in frame or part == "$A"]
    pipeline.post_processor = processors.TemplateProcessing(single=layout, special_tokens=list(frame.items()))
    return pipeline


def _per_token(metadata: Mapping[str, Any], key: str, count: int, default: float) -> np.ndarray:
    values = np.asarray(metadata[key]) if key in metadata else np.full(count, default)
    if len(values) < count:
        raise ValueError(f"{key} has {len(values)} values for {count} tokens")
    return values[:count]


def _description(checkpoint: Checkpoint, tokens: Sequence[str]) -> dict[str, Any]:
    """tokenizer.json again: whole, or from what Skerry stored of it and the standard keys that hold its bulk."""
    metadata = checkpoint.metadata
    if keys.PIPELINE not in metadata:
        return parse_json(checkpoint.path, metadata[keys.WHOLE_JSON].encode())
    description = parse_json(checkpoint.path, metadata[keys.PIPELINE].encode())
    model = description["model"]
    model["vocab"] = {spelling: token for token, spelling in enumerate(tokens[: model["vocab"]])}
    model["merges"] = metadata.get(keys.MERGES, ())
    return description


def _sentencepiece(
    metadata: Mapping[str, Any], vocabulary: dict[str, int], types: np.ndarray, named: Mapping[str, str]
) -> tokenizers.Tokenizer:
    scores = _per_token(metadata, keys.SCORES, len(types), 0.0).tolist()
    normal = (types == TokenType.NORMAL).tolist()
    pieces = [piece for piece, token in vocabulary.items() if normal[token] and len(piece) <= LONGEST_PIECE]
    pieces.sort(key=lambda piece: (-scores[vocabulary[piece]], -len(piece)))
    merges = every_split(pieces, vocabulary)
    model = models.BPE(vocabulary, merges, unk_token=named.get("unk_token"), fuse_unk=True, byte_fallback=True)
    pipeline = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend("▁")] if metadata.get(keys.ADD_SPACE_PREFIX, True) else []
    pipeline.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    pipeline.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return pipeline
