"""From documents to the sequences of ids that calibration runs."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from itertools import pairwise
from pathlib import Path
from random import Random

from skerry.errors import SkerryError
from skerry.quantization.corpus.documents import Chat, Document, default_files, read_documents
from skerry.text import Text
from skerry.text.chat.history import render_history

SEQUENCE_TOKENS = 512
_SAMPLE = 1 << 23  # characters that are parsed and checked, if fewer would give the tokens
_CHARACTERS_PER_TOKEN = 32  # generous, for JSON's escapes and keys that are not used
_LONGEST_CHAT = 1 << 15  # characters; the rest would crowd out other documents
_TODAY = date(2025, 6, 17)  # for templates that print it: any day will do, if it is always the same


def calibration_tokens(
    text: Text, vocabulary: int, context: int, path: Path | None, tokens: int, seed: int
) -> list[list[int]]:
    """Sequences with `tokens` ids in all, or fewer if the text runs out. Any run of them mixes the kinds fairly."""
    random, length = Random(seed), min(SEQUENCE_TOKENS, context)
    if text.tokenizer is None and path is None:
        ends = [*range(0, tokens, length), tokens]
        return [random.choices(range(vocabulary), k=end - start) for start, end in pairwise(ends)]
    packer = _Packer(text, vocabulary, length)
    characters = max(_SAMPLE, tokens * _CHARACTERS_PER_TOKEN)
    files = [path] if path else default_files()
    kinds = [read_documents(file, characters, random) for file in files]
    shares = [1] if path else [file.stat().st_size for file in files]
    sequences = _interleaved(_drawn([packer.sequences(kind) for kind in kinds], shares, tokens), random)
    if not sequences:
        raise SkerryError(f"{path or 'The calibration text'} gives this model no tokens. Give a file with more text.")
    return sequences


def _drawn(sources: list[Iterator[list[int]]], shares: list[int], tokens: int) -> list[list[list[int]]]:
    """Sequences from each source, in proportion to its share for as long as it lasts."""
    drawn: list[list[list[int]]] = [[] for _ in sources]
    counts = dict.fromkeys(range(len(sources)), 0)
    while counts and tokens > 0:
        kind = min(counts, key=lambda kind: (counts[kind] + SEQUENCE_TOKENS / 2) / shares[kind])
        if sequence := next(sources[kind], [])[:tokens]:
            drawn[kind].append(sequence)
            counts[kind] += len(sequence)
            tokens -= len(sequence)
        else:
            del counts[kind]
    return drawn


def _interleaved(kinds: list[list[list[int]]], random: Random) -> list[list[int]]:
    """Spreads each kind evenly from one end to the other."""
    placed = []
    for kind in kinds:
        random.shuffle(kind)
        placed += [((index + 0.5) / len(kind), sequence) for index, sequence in enumerate(kind)]
    return [sequence for _, sequence in sorted(placed, key=lambda pair: pair[0])]


class _Packer:
    def __init__(self, text: Text, vocabulary: int, length: int) -> None:
        self._tokenizer = text.require_tokenizer()
        self._template = text.template and text.template.dated(_TODAY)
        self._opening = self._tokenizer.prefix[: length - 1]
        self._room = length - len(self._opening)
        self._vocabulary = vocabulary

    def sequences(self, documents: list[Document]) -> Iterator[list[int]]:
        """Documents run on from one sequence into the next. That fills the sequences and varies their first token,
        of which a model without BOS makes an attention sink. Some chats start a sequence, as they do in use."""
        held: list[int] = []
        may_end_early = False
        for document in documents:
            if may_end_early and isinstance(document, Chat) and 2 * len(held) > self._room:
                yield self._opening + held
                held, may_end_early = [], False
            held += self._encode(document)
            while len(held) >= self._room:
                yield self._opening + held[: self._room]
                held, may_end_early = held[self._room :], True
        if held:
            yield self._opening + held

    def _encode(self, document: Document) -> list[int]:
        ids = self._tokenizer.encode_shielded(self._shielded(document))
        if ids[: len(self._opening)] == self._opening:  # a template wrote BOS
            ids = ids[len(self._opening) :]
        return [token for token in ids if token < self._vocabulary]

    def _shielded(self, document: Document) -> str:
        shield = self._tokenizer.shield
        if isinstance(document, Chat):
            if self._template:
                with suppress(SkerryError):
                    rendered = render_history(self._template, *document, shield=shield, open_turn=False)
                    return rendered[:_LONGEST_CHAT]
            document = document.as_text()[:_LONGEST_CHAT]
        return shield(document) + "\n\n"
