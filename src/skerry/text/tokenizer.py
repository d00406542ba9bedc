"""Text to ids and back, over a pipeline of the `tokenizers` library."""

import json
import operator
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import normalizers

from skerry.errors import SkerryError
from skerry.text import pretokenizers
from skerry.text.description import stages

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# The time that a tokenizer with patterns of its own gets for a text, both by the clock and of the processor.
MAX_SECONDS = 5.0
MAX_SECONDS_A_CHARACTER = 50e-6

_LARGEST_ID = 2**32 - 1

# Role markers are often added without the `special` flag, but they look like this.
_CONTROL_LOOK = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>")

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE_BYTES = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
BYTE_OF_CHARACTER = {chr(byte): bytes([byte]) for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}

# Printable, caseless and unchanged by normalization, so that they come through a template's filters whole.
_YI_SYLLABLES = range(0xA000, 0xA48D)


@contextmanager
def library_faults(subject: str) -> Iterator[None]:
    """Reports a fault of a model's tokenizer data as a SkerryError. For those, `tokenizers` raises or panics."""
    try:
        yield
    except (SkerryError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        if _is_interface_change(error):
            raise SkerryError(
                f"Skerry does not work with the installed tokenizers {tokenizers.__version__} ({error}). "
                "Install Skerry again, so that pip picks a version that it supports."
            ) from error
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:500]
        raise SkerryError(f"{subject}: {cause}. Download or convert the model again.") from error


def _is_interface_change(error: BaseException) -> bool:
    """A file can give a value of the wrong type, but cannot take away one of the library's names or parameters."""
    if isinstance(error, AttributeError):
        return not isinstance(error.obj, str | int | float | list | dict)
    return isinstance(error, TypeError) and bool(re.search("(keyword|positional) argument", str(error)))


def _described(component: Any) -> Any:
    return None if component is None else json.loads(component.__getstate__())


def _has_unknown_patterns(pipeline: tokenizers.Tokenizer) -> bool:
    splitting = _described(pipeline.pre_tokenizer)
    known = pretokenizers.recognize({"pre_tokenizer": splitting, "model": {}})
    return "Regex" in str([_described(pipeline.normalizer), None if known else splitting])


class _Watch:
    """A pattern can take for ever, and the library cannot be stopped. So it runs on a thread that can be abandoned."""

    def __init__(self) -> None:
        self._abandoned: Future[list[int]] | None = None

    def run(self, encode: Callable[[], list[int]], seconds: float) -> list[int]:
        result: Future[list[int]] = Future()

        def work() -> None:
            try:
                result.set_result(encode())
            except BaseException as error:
                result.set_exception(error)

        if self._abandoned is None or self._abandoned.done():  # else they would pile up
            spent = time.process_time() + seconds  # on a busy machine, or in a suspended process, the clock runs ahead
            threading.Thread(target=work, name="skerry-tokenizer", daemon=True).start()
            while seconds > 0 and not wait([result], seconds).done:
                seconds = spent - time.process_time()
            if result.done():
                return result.result()
            self._abandoned = result
        raise SkerryError(
            "The patterns in the model's tokenizer take too long to split a text. "
            "Use the tokenizer from the model's makers, or give token ids."
        )


class Tokenizer:
    """Safe to share between threads. `named_tokens` maps roles such as "eos_token" to spellings."""

    def __init__(self, pipeline: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        self.pipeline, self.named_tokens = pipeline, named_tokens
        self._added = dict(sorted(pipeline.get_added_tokens_decoder().items()))
        self.control_tokens: Mapping[str, int] = {
            added.content: token
            for token, added in self._added.items()
            if added.special or _CONTROL_LOOK.fullmatch(added.content)
        }
        self._decoder_stages = {stage["type"] for stage in stages(_described(pipeline.decoder), "decoders")}
        self._watch = _Watch() if _has_unknown_patterns(pipeline) else None
        self.named_ids: Mapping[str, int] = {
            role: token for role, text in named_tokens.items() if (token := pipeline.token_to_id(text)) is not None
        }
        self._pieces: dict[int, bytes] = {}
        self._space_follows: dict[int | None, bool] = {}
        self._mark = "".join(map(chr, random.SystemRandom().choices(_YI_SYLLABLES, k=8)))

        # What the pipeline puts round every text: usually BOS or nothing before it, and nothing after.
        probe = pipeline.encode("", add_special_tokens=False)
        probe.pad(1, pad_id=_LARGEST_ID)
        framed: list[int] = pipeline.post_process(probe).ids
        self.prefix = framed[: framed.index(_LARGEST_ID)]
        self.suffix = framed[len(self.prefix) + 1 :]

    def encode(self, text: str) -> list[int]:
        """The ids of raw text, with BOS if the model takes one. A special token's spelling becomes that token."""
        return self.prefix + self.encode_bare(text) + self.suffix

    def encode_bare(self, text: str) -> list[int]:
        """The same, with no BOS or EOS added."""
        return self._encode(self.pipeline, text)

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`: the BOS that it adds is dropped, and other special tokens are spelled out."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise SkerryError("Token ids must be a list of integers.") from None
        if tokens[: len(self.prefix)] == self.prefix:
            tokens = tokens[len(self.prefix) :]
        if self.suffix and tokens[-len(self.suffix) :] == self.suffix:
            tokens = tokens[: -len(self.suffix)]
        return b"".join(map(self.piece, tokens, [None, *tokens])).decode(errors="replace")

    def piece(self, token: int, previous: int | None) -> bytes:
        """The bytes that a token adds after `previous`, which is None at the start of a text."""
        piece = self._spelling(token)
        if (previous is None or previous in self._added) and self._inserts_space(previous):
            return piece.removeprefix(b" ")
        return piece

    def shield(self, text: str) -> str:
        """Breaks each control token's spelling with a mark, so that `encode_shielded` reads it as plain text."""
        if not self.control_tokens:
            return text
        openings, spellings = self._control_search
        return openings.sub(lambda at: at[0] + self._mark * text.startswith(spellings, at.start()), text)

    def encode_shielded(self, text: str) -> list[int]:
        """The ids of a text that has shielded parts, with no BOS added."""
        text = text.replace(json.dumps(self._mark).strip('"'), self._mark)  # a template may write ASCII-only JSON
        return self._encode(self._unmarking_pipeline if self._mark in text else self.pipeline, text)

    @cached_property
    def _control_search(self) -> tuple[re.Pattern[str], tuple[str, ...]]:
        openings = {f"{re.escape(spelling[0])}(?={re.escape(spelling[1:2])})" for spelling in self.control_tokens}
        return re.compile("|".join(openings)), tuple(self.control_tokens)

    @cached_property
    @library_faults("The model's tokenizer cannot encode this text")
    def _unmarking_pipeline(self) -> tokenizers.Tokenizer:
        """Shares the vocabulary, and takes the marks out only after it has looked for control tokens."""
        twin = tokenizers.Tokenizer(self.pipeline.model)
        own = [self.pipeline.normalizer] if self.pipeline.normalizer is not None else []
        twin.normalizer = normalizers.Sequence([normalizers.Replace(self._mark, ""), *own])
        twin.pre_tokenizer = self.pipeline.pre_tokenizer
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    added.content,
                    single_word=added.single_word,
                    lstrip=added.lstrip,
                    rstrip=added.rstrip,
                    normalized=added.normalized and added.content not in self.control_tokens,
                )
                for added in self._added.values()
            ]
        )
        return twin

    def _spelling(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self.spell(token)
        return piece

    def spell(self, token: int) -> bytes:
        """A token's bytes in the middle of a text."""
        if token in self._added:
            content: str = self._added[token].content
            return (content if "ByteLevel" in self._decoder_stages else content.replace("▁", " ")).encode()
        entry: str | None = self.pipeline.id_to_token(token) if 0 <= token <= _LARGEST_ID else None
        if entry is None:
            return b""
        # The library's decoders give strings, which cannot hold part of a character.
        if "ByteLevel" in self._decoder_stages:
            if set(entry) <= BYTE_OF_CHARACTER.keys():
                return b"".join(BYTE_OF_CHARACTER[character] for character in entry)
            return entry.encode()
        if "ByteFallback" in self._decoder_stages and (byte := BYTE_TOKEN.fullmatch(entry)):
            return bytes.fromhex(byte[1])
        decoder = self.pipeline.decoder
        with library_faults(f"The model's tokenizer cannot decode token {token}"):
            after_a_word: str = decoder.decode(["a", entry]) if decoder is not None else f"a {entry}"
        return after_a_word[1:].encode()

    def _inserts_space(self, previous: int | None) -> bool:
        """Whether encoding puts a space before a text, or after an added token, as SentencePiece does."""
        if previous not in self._space_follows:
            lead = "" if previous is None else self._added[previous].content
            ids = [token for token in self.encode_bare(lead + "a") if token != previous]
            self._space_follows[previous] = b"".join(map(self._spelling, ids)).startswith(b" ")
        return self._space_follows[previous]

    def _encode(self, pipeline: tokenizers.Tokenizer, text: str) -> list[int]:
        def encode() -> list[int]:
            with library_faults("The model's tokenizer cannot encode this text"):
                # Only the batch calls release the GIL, which other threads' streams need.
                ids: list[int] = pipeline.encode_batch_fast([text], add_special_tokens=False)[0].ids
            return ids

        _check_text(text)
        return self._watch.run(encode, MAX_SECONDS + MAX_SECONDS_A_CHARACTER * len(text)) if self._watch else encode()


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise SkerryError(f"Text to encode must be a str, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SkerryError(
            f"The text has a lone surrogate (U+{ord(text[error.start]):04X}), which is not a character. "
            "It was probably read in the wrong encoding; give it as UTF-8."
        ) from None
