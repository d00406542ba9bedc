"""The text side of a GGUF file that Skerry writes: llama.cpp's keys, and what Skerry needs to be exact."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import GGUFValue, GGUFValueType

from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.gguf_writer import typed_metadata
from skerry.errors import SkerryError
from skerry.text import gguf_keys as keys
from skerry.text import pretokenizers
from skerry.text.description import stages
from skerry.text.gguf_keys import TokenType
from skerry.text.text import Text, conventional_end_tokens
from skerry.text.tokenizer import BYTE_TOKEN, Tokenizer

Metadata = dict[str, GGUFValue]

_LOWEST_SCORE = -1e9


def copy_metadata(checkpoint: Checkpoint, vocabulary: int) -> Metadata:
    """A GGUF file's own keys, whether or not Skerry can use its tokenizer."""
    stored = typed_metadata(checkpoint).items()
    metadata = {key: value for key, value in stored if key.startswith(("tokenizer.", "general.sampling."))}
    metadata.setdefault(keys.MODEL, _string("none"))
    if keys.TOKENS in metadata and (count := len(metadata[keys.TOKENS].value)) != vocabulary:
        fillers = {keys.TOKENS: _filler, keys.TOKEN_TYPES: lambda _: TokenType.UNUSED.value, keys.SCORES: lambda _: 0}
        if count > vocabulary:
            raise _too_many_tokens(count, vocabulary)
        for key in fillers.keys() & metadata.keys():
            values = [*metadata[key].value[:count], *map(fillers[key], range(count, vocabulary))]
            metadata[key] = GGUFValue(values, GGUFValueType.ARRAY, metadata[key].sub_type)
    return metadata


def describe(text: Text, vocabulary: int) -> Metadata:
    if text.tokenizer is None and text.tokenizer_fault is None:
        metadata = {keys.MODEL: _string("none")}
    else:
        metadata = _tokenizer_keys(text.require_tokenizer(), vocabulary)

    if ends := sorted(token for token in text.end_tokens if token < vocabulary):
        metadata[keys.END_TOKENS] = _array(ends, GGUFValueType.INT32)
        eos = metadata.setdefault(keys.NAMED_TOKENS["eos_token"], _token(ends[0])).value
        # llama.cpp knows the conventional ones by their spelling, and has room for two more.
        others = sorted(set(ends) - conventional_end_tokens(text.tokenizer) - {eos})
        metadata |= {key: _token(token) for key, token in zip(keys.TURN_ENDS, others, strict=False)}

    sources = {re.sub(r"[^A-Za-z0-9]", "_", name): source for name, source in _sources(text).items()}
    if "default" in sources:
        metadata[keys.TEMPLATE] = _string(sources.pop("default"))
    if sources:
        metadata[keys.TEMPLATE_NAMES] = _array(list(sources), GGUFValueType.STRING)
        metadata |= {f"{keys.TEMPLATE}.{name}": _string(source) for name, source in sources.items()}

    for name, value in text.sampling_defaults.items():
        metadata[keys.SAMPLING[name]] = (
            GGUFValue(int(value), GGUFValueType.INT32)
            if name == "top_k"
            else GGUFValue(float(value), GGUFValueType.FLOAT32)
        )
    return metadata


def _sources(text: Text) -> Mapping[str, str]:
    return text.template.sources if text.template else {}


def _tokenizer_keys(tokenizer: Tokenizer, vocabulary: int) -> Metadata:
    description = json.loads(tokenizer.pipeline.to_str())
    model = description["model"]
    tokens, types = _token_table(tokenizer, description, vocabulary)
    merges = model.get("merges", [])
    metadata = {
        keys.TOKENS: _array(tokens, GGUFValueType.STRING),
        keys.TOKEN_TYPES: _array([kind.value for kind in types], GGUFValueType.INT32),
        keys.ADD_BOS: _flag(bool(tokenizer.prefix)),
        keys.ADD_EOS: _flag(bool(tokenizer.suffix)),
    }
    for role, key in keys.NAMED_TOKENS.items():
        if (token := tokenizer.named_ids.get(role, vocabulary)) < vocabulary:
            metadata[key] = _token(token)
    if tokenizer.prefix:
        metadata.setdefault(keys.NAMED_TOKENS["bos_token"], _token(tokenizer.prefix[0]))

    splitting = stages(description["pre_tokenizer"], "pretokenizers")
    if byte_level := any(stage["type"] == "ByteLevel" for stage in splitting):
        kind = pretokenizers.recognize(description)
        metadata |= {keys.MODEL: _string("gpt2"), keys.PRE: _string(kind.names[0] if kind else "default")}
        portable = kind is not None
    else:
        metadata |= {keys.MODEL: _string("llama"), keys.PRE: _string("default")}
        metadata[keys.SCORES] = _array(_scores(tokens, merges), GGUFValueType.FLOAT32)
        first = tokenizer.encode("a")[len(tokenizer.prefix) :][:1]
        metadata[keys.ADD_SPACE_PREFIX] = _flag(any(tokens[token].startswith("▁") for token in first))
        portable = model.get("byte_fallback", False) and all(stage["type"] == "Metaspace" for stage in splitting)
    if not portable or model["type"] != "BPE":
        logging.getLogger("skerry").warning(
            "llama.cpp has no tokenizer that splits text as this model's does. "
            "Skerry will get the right ids from the file, but llama.cpp may not."
        )

    # GGUF writes a merge as "left right", which is ambiguous if either has a space.
    joined = [" ".join(merge) for merge in merges]
    unambiguous = all(merge.count(" ") == 1 for merge in joined)
    if byte_level or (joined and unambiguous):
        metadata[keys.MERGES] = _array(joined, GGUFValueType.STRING)
    size = len(model["vocab"])
    if model["type"] == "BPE" and unambiguous and model["vocab"] == dict(zip(tokens, range(size), strict=False)):
        metadata[keys.PIPELINE] = _json({**description, "model": {**model, "vocab": size, "merges": []}})
    else:
        metadata[keys.WHOLE_JSON] = _json(description)
    return metadata


def _token_table(
    tokenizer: Tokenizer, description: Mapping[str, Any], vocabulary: int
) -> tuple[list[str], list[TokenType]]:
    model = description["model"]
    tokens, types = list(map(_filler, range(vocabulary))), [TokenType.UNUSED] * vocabulary
    for spelling, token in tokenizer.pipeline.get_vocab(with_added_tokens=False).items():
        if token >= vocabulary:
            raise _too_many_tokens(tokenizer.pipeline.get_vocab_size(), vocabulary)
        is_byte = model.get("byte_fallback") and BYTE_TOKEN.fullmatch(spelling)
        tokens[token], types[token] = spelling, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in description["added_tokens"]:
        if added["id"] < vocabulary:  # some tokenizers add a padding token for which the model has no row
            is_control = added["content"] in tokenizer.control_tokens
            tokens[added["id"]] = added["content"]
            types[added["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    return tokens, types


def _scores(tokens: Sequence[str], merges: Sequence[Sequence[str]]) -> list[float]:
    """Scores under which SentencePiece joins pieces in the order of the merges."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks[token]) if token in ranks else _LOWEST_SCORE for token in tokens]


def _filler(token: int) -> str:
    return f"[PAD{token}]"


def _too_many_tokens(count: int, vocabulary: int) -> SkerryError:
    return SkerryError(
        f"The tokenizer has {count:,} tokens but the model has only {vocabulary:,}. "
        "Check that the tokenizer files belong to this model."
    )


def _string(value: str) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.STRING)


def _json(value: Mapping[str, Any]) -> GGUFValue:
    return _string(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def _flag(value: bool) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.BOOL)


def _token(token: int) -> GGUFValue:
    return GGUFValue(token, GGUFValueType.UINT32)


def _array(values: Sequence[Any], item: GGUFValueType) -> GGUFValue:
    return GGUFValue(values, GGUFValueType.ARRAY, item)
