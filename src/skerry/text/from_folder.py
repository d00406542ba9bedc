"""Reads the text side of a Hugging Face folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from skerry.checkpoints import read_json
from skerry.checkpoints.checkpoint import Checkpoint
from skerry.checkpoints.reading import MAX_HEADER_BYTES, mapped
from skerry.errors import SkerryError
from skerry.text import tiktoken_file
from skerry.text.description import added_token, build_pipeline, check_spellings
from skerry.text.gguf_keys import SAMPLING
from skerry.text.template import ChatTemplate
from skerry.text.text import Text, conventional_end_tokens
from skerry.text.tokenizer import Tokenizer, library_faults

# These hold a vocabulary, but how to split text is known only to a class in transformers.
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")


def read_folder(checkpoint: Checkpoint) -> Text:
    folder = checkpoint.path
    settings = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # its presence marks a config that supersedes the older file
        settings |= _optional_json(folder / "special_tokens_map.json")
    generation = _optional_json(folder / "generation_config.json")
    named = _named_tokens(settings)

    tokenizer, fault = None, None
    if (folder / "tokenizer.json").exists():
        with library_faults(f"{folder / 'tokenizer.json'} is not a valid tokenizer"):
            pipeline = build_pipeline(read_json(folder / "tokenizer.json"))
            _add_declared_tokens(pipeline, settings, named)
            tokenizer = Tokenizer(pipeline, named)
    elif (folder / tiktoken_file.FILE).exists() and tiktoken_file.is_moonshots(settings):
        with library_faults(f"{folder / tiktoken_file.FILE} is not a valid vocabulary"):
            pipeline = tiktoken_file.build_pipeline(_read_text(folder / tiktoken_file.FILE), settings)
            tokenizer = Tokenizer(pipeline, named)
    elif found := [name for name in _VOCABULARY_FILES if (folder / name).exists()]:
        fault = (
            f"{folder} has {found[0]} but no tokenizer.json, which Skerry needs for text. Make it with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )

    ends = conventional_end_tokens(tokenizer)
    ends |= _declared_ends(checkpoint.metadata, folder / "config.json")
    ends |= _declared_ends(generation, folder / "generation_config.json")
    if tokenizer and "eos_token" in tokenizer.named_ids:
        ends.add(tokenizer.named_ids["eos_token"])
    sources = _template_sources(folder, settings)
    template = ChatTemplate(sources, named) if sources else None
    return Text(tokenizer, template, frozenset(ends), _sampling_defaults(generation), fault)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size or not path.is_file():
            with mapped(path) as data:  # refuses a pipe, and what a failed download leaves in a file's place
                if len(data) > MAX_HEADER_BYTES:
                    raise SkerryError(f"{path} is too large: text files are limited to {MAX_HEADER_BYTES >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SkerryError(f"Cannot read {path} as UTF-8 text: {error}.") from error


def _spelling(token: Any) -> str | None:
    spelling = token.get("content") if isinstance(token, dict) else token
    return spelling if isinstance(spelling, str) else None


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The spellings that a template gets as variables, such as bos_token."""
    declared = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        declared |= extra
    return {key: text for key, value in declared.items() if (text := _spelling(value))}


def _add_declared_tokens(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any], named: Mapping[str, str]) -> None:
    """Adds the tokens that the config names and tokenizer.json lacks, in the order that transformers does."""
    listed = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    declared = [*named.values(), *filter(None, map(_spelling, extra if isinstance(extra, list) else ()))]
    check_spellings([*declared, *(entry["content"] for _, entry in listed)])
    pipeline.add_tokens([added_token(entry) for _, entry in listed])
    present = {added.content for added in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_special_tokens([spelling for spelling in declared if spelling not in present])


def _declared_ends(config: Mapping[str, Any], path: Path) -> set[int]:
    declared = config.get("eos_token_id")
    ids = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if not all(isinstance(token, int) for token in ids):
        raise SkerryError(f"eos_token_id in {path} must be an integer or a list of them, not {declared!r}.")
    return {token for token in ids if token >= 0}


def _sampling_defaults(generation: Mapping[str, Any]) -> dict[str, float]:
    defaults = {name: generation[name] for name in SAMPLING if isinstance(generation.get(name), int | float)}
    return defaults | {"temperature": 0.0} if generation.get("do_sample") is False else defaults


def _template_sources(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: _read_text(path) for name, path in files.items()}
    declared = settings.get("chat_template") or _optional_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(declared, str):
        return {"default": declared}
    if isinstance(declared, list) and all(isinstance(entry, dict) for entry in declared):
        declared = {entry.get("name"): entry.get("template") for entry in declared}
    if not isinstance(declared, dict) or not all(isinstance(text, str) for pair in declared.items() for text in pair):
        raise SkerryError(f"The chat_template in {folder} must be a string, or a list of names and templates.")
    return declared
