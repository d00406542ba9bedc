"""What each part of the work takes of the calibration text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

from skerry.layers.decoder import Decoder
from skerry.quantization.corpus import SEQUENCE_TOKENS, calibration_tokens
from skerry.text import Text

_HELD_OUT_TOKENS, _FEWEST_HELD_OUT = 3072, 256
_PROBES, _PROBE_TOKENS = 8, 192
_OPENINGS_SHARE = 1 / 64

Sequences = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Samples:
    training: Sequences
    openings: Sequences  # single tokens, for a model in which any token may come first and become the attention sink
    probes: Sequences
    held_out: Sequences  # for measuring; nothing is learnt from these

    @property
    def tokens(self) -> int:
        return sum(map(len, self.training))

    def for_tuning(self) -> tuple[Sequences, Sequences]:
        """What it learns from, which is nothing if there is too little text, and what it is judged on."""
        if len(self.training) > 1:
            judged = max(min(len(self.held_out), len(self.training) // 4), 1)
            return self.training[:-judged], self.training[-judged:]
        (only,) = self.training
        cut = len(only) * 3 // 4
        return [only[:cut]] if cut else [], [[only[0], *only[cut:]]]  # the first token may be BOS


def draw_samples(decoder: Decoder, text: Text, path: Path | None, tokens: int, seed: int) -> Samples:
    """A user's file is all for learning, so the held-out text is always Skerry's own, or random without a tokenizer."""

    def drawn(path: Path | None, tokens: int) -> list[list[int]]:
        return calibration_tokens(text, decoder.vocabulary, decoder.context, path, tokens, seed)

    own = drawn(path, tokens) if path else []
    reserved = min(_HELD_OUT_TOKENS, max((sum(map(len, own)) or tokens) // 4, _FEWEST_HELD_OUT))
    if own:
        training, held_out = own, drawn(None, reserved)
    else:  # a whole sequence more than is reserved makes two at the least, so that one can be held out
        training, held_out = _split(drawn(None, reserved + max(tokens, SEQUENCE_TOKENS)), tokens, reserved)
    seen = sorted({token for sequence in training for token in sequence})
    count = 0 if text.tokenizer and text.tokenizer.prefix else int(_OPENINGS_SHARE * sum(map(len, training)))
    openings = [[token] for token in Random(seed).sample(seen, min(count, len(seen)))]
    return Samples(training, openings, [sequence[:_PROBE_TOKENS] for sequence in training[:_PROBES]], held_out)


def _split(sequences: list[list[int]], tokens: int, reserved: int) -> tuple[list[list[int]], list[list[int]]]:
    """At most `tokens` from the start, and whole sequences from the end until there are `reserved`."""
    held_out: list[list[int]] = []
    while len(sequences) > 1 and sum(map(len, held_out)) < reserved:
        held_out.append(sequences.pop())
    starts = zip(sequences, accumulate(map(len, sequences), initial=0), strict=False)
    return [sequence[: tokens - start] for sequence, start in starts if start < tokens], held_out
