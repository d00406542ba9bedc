"""tokenizer.json as data, and the limits on what it may ask for.

The `tokenizers` library cannot be interrupted, and ends the process when memory runs out, so these are checked first.
"""

import base64
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from skerry.text.merges import merge_pairs

Stage = Mapping[str, Any]

MAX_TOKEN_CHARACTERS = 2**12
MAX_UNUSED_IDS = 2**20  # the library lists every gap when it writes a vocabulary
MAX_STAGES = 2**5  # in one component; also of the tokens that are put round a text
MAX_GROWTH = 2**8  # how many characters the stages together can make of one
MAX_WORD_CHARACTERS = 2**8  # WordPiece takes the cube of a word's length
MAX_STAGE_CHARACTERS = 2**16  # of all the stages as JSON
_MAX_REPLACED_PATTERN = 2**6

_MEMBERS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
_BPE_OPTIONS = (
    *("dropout", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"),
    *("continuing_subword_prefix", "end_of_word_suffix"),
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CHARSMAP = re.compile(r'"precompiled_charsmap": "([\w+/=]*)"')

# The most characters that a stage makes of one. Pre-tokenizers that are not here only split.
_GROWTH = {"NFKC": 18, "NFKD": 18, "NFC": 3, "NFD": 4, "BertNormalizer": 12, "ByteLevel": 4}
_GROWTH |= dict.fromkeys(("Lowercase", "Metaspace", "BPEDecoder", "CTC", "WordPiece"), 2)


def stages(component: Stage | None, key: str) -> list[Stage]:
    """A component of tokenizer.json as a flat list. `key` is where a Sequence of its kind keeps its members."""
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [stage for member in component[key] for stage in stages(member, key)]
    return [component]


def build_pipeline(description: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """What `Tokenizer.from_str` gives for its JSON. The library takes a vocabulary much faster as Python's objects."""
    _check_description(description)
    options = {key: value for key, value in description["model"].items() if value is not None}
    if options.pop("type", None) != "BPE":
        return tokenizers.Tokenizer.from_str(json.dumps(description))
    vocabulary, merges = options.pop("vocab"), options.pop("merges")
    empty = {**description, "added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(empty))
    known = {key: options[key] for key in _BPE_OPTIONS if key in options}
    pipeline.model = tokenizers.models.BPE(vocabulary, merge_pairs(merges, vocabulary), **known)
    pipeline.add_tokens([added_token(entry) for entry in description.get("added_tokens", ())])
    return pipeline


def added_token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})


def _check_description(description: Mapping[str, Any]) -> None:
    """Raises ValueError for one that is past a limit."""
    _check_model(description["model"])
    check_spellings([added["content"] for added in description.get("added_tokens", ())])
    listed = _listed(description)
    for chain in (listed["normalizer"] + listed["pre_tokenizer"], listed["decoder"]):
        if math.prod(map(_growth, chain)) > MAX_GROWTH:
            raise ValueError(f"its stages could make a text more than {MAX_GROWTH} times as long")
        for stage in chain:
            if stage["type"] == "Replace":
                _check_replaced(stage["pattern"].get("Regex", ""))
    _check_frame(listed["post_processor"])


def check_spellings(spellings: Collection[str]) -> None:
    if max(map(len, spellings), default=0) > MAX_TOKEN_CHARACTERS:
        raise ValueError(f"it has a token of more than {MAX_TOKEN_CHARACTERS:,} characters")


def _listed(description: Mapping[str, Any]) -> dict[str, list[Stage]]:
    """Each component's stages as the library reads them, which is by their fields if their type is wrong or missing."""
    components = {name: description.get(name) for name in _MEMBERS}
    text = json.dumps({**components, "model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}})
    for table in _CHARSMAP.findall(text):
        _replacements(table)
    if len(_CHARSMAP.sub("", text)) > MAX_STAGE_CHARACTERS:
        raise ValueError(f"its stages take more than {MAX_STAGE_CHARACTERS:,} characters")
    read = json.loads(tokenizers.Tokenizer.from_str(text).to_str())
    listed = {name: stages(read[name], key) for name, key in _MEMBERS.items()}
    if any(len(found) > MAX_STAGES for found in listed.values()):
        raise ValueError(f"it has a sequence of more than {MAX_STAGES} stages")
    return listed


def _replacements(charsmap: str) -> list[str]:
    """SentencePiece's table is the size of a trie, the trie, and the replacements with a zero after each."""
    table = base64.b64decode(charsmap)
    trie = int.from_bytes(table[:4], "little")
    if trie > len(table):
        raise ValueError("its precompiled_charsmap is cut short")
    return table[4 + trie :].decode().split("\0")


def _check_model(model: Stage) -> None:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict) and max(vocabulary.values(), default=0) >= len(vocabulary) + MAX_UNUSED_IDS:
        raise ValueError(f"its ids leave more than {MAX_UNUSED_IDS:,} unused")
    check_spellings(vocabulary if isinstance(vocabulary, dict) else [piece for piece, _ in vocabulary])
    if any(len(model.get(key) or "") > MAX_STAGES for key in ("continuing_subword_prefix", "end_of_word_suffix")):
        raise ValueError(f"it marks parts of words with more than {MAX_STAGES} characters")
    if model.get("max_input_chars_per_word", 0) > MAX_WORD_CHARACTERS:
        raise ValueError(f"its max_input_chars_per_word is more than {MAX_WORD_CHARACTERS}")


def _growth(stage: Stage) -> int:
    match stage["type"]:
        case "Replace":  # a pattern that matches nothing inserts its content between characters
            return max(1, len(stage["content"]) + (not stage["pattern"].get("String")))
        case "Prepend":
            return 1 + len(stage["prepend"])
        case "Precompiled":
            return max(1, *map(len, _replacements(stage["precompiled_charsmap"])))
    return _GROWTH.get(stage["type"], 1)


def _check_replaced(pattern: str) -> None:
    """Unlike a pre-tokenizer's pattern, this also runs while loading and decoding, where it has no time limit."""
    plain = pattern[: _MAX_REPLACED_PATTERN + 1]
    for one_character in (r"\\[pP]\{\w+\}|\\[^cCM]", r"\[[^][]+\]", r"\(\?<?[=!][^()*+?{]*\)"):  # or a look-around
        plain = re.sub(one_character, "x", plain)
    if len(pattern) > _MAX_REPLACED_PATTERN or re.search(r"[][(\\]|[*+?{][^|]*[*+?{]", plain):
        raise ValueError(f"it replaces the pattern {pattern[:80]!r}, which is long, or has groups or several repeats")


def _check_frame(processors: list[Stage]) -> None:
    frames = [stage for stage in processors if stage["type"] == "TemplateProcessing"]
    if len(frames) > 1:
        raise ValueError("its post_processor has several templates")
    for frame in frames:
        names = [piece["SpecialToken"]["id"] for piece in frame["single"] if "SpecialToken" in piece]
        added = [frame["special_tokens"][name] for name in names]
        if len(frame["single"]) != len(names) + 1:
            raise ValueError("its post_processor repeats a text or drops it")
        if sum(max(1, len(each["ids"]), len(each["tokens"])) for each in added) > MAX_STAGES:
            raise ValueError(f"its post_processor puts more than {MAX_STAGES} tokens round a text")
