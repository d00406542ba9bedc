"""What each part of the work takes of the calibration text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

from skerry.layers.decoder import Decoder
from skerry.quantization.corpus import SEQUENCE_TOKENS, calibration_tokens
from skerry.text import Text

_HELD_OUT_TOKENS = 3072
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
        """What it learns from, and what it judges itself on. That is the held-out text only if there is no other."""
        judged = max(min(len(self.held_out), len(self.training) // 4), 1)
        if len(self.training) == 1:
            return self.training, self.held_out
        return self.training[:-judged], self.training[-judged:]


def draw_samples(decoder: Decoder, text: Text, path: Path | None, tokens: int, seed: int) -> Samples:
    """A user's file is all for learning, so the held-out text is always Skerry's own, or random without a tokenizer."""

    def drawn(path: Path | None, tokens: int) -> list[list[int]]:
        return calibration_tokens(text, decoder.vocabulary, decoder.context, path, tokens, seed)

    reserved = min(_HELD_OUT_TOKENS, max(tokens // 4, 256))
    # A whole sequence more than is reserved makes two at the least, so that one can be held out.
    training, held_out = drawn(None, reserved + (0 if path else max(tokens, SEQUENCE_TOKENS))), list[list[int]]()
    while training[0 if path else 1 :] and sum(map(len, held_out)) < reserved:
        held_out.append(training.pop())
    starts = accumulate(map(len, training), initial=0)
    within = [sequence[: tokens - start] for sequence, start in zip(training, starts, strict=False) if start < tokens]
    training = drawn(path, tokens) if path else within
    seen = sorted({token for sequence in training for token in sequence})
    count = 0 if text.tokenizer and text.tokenizer.prefix else int(_OPENINGS_SHARE * sum(map(len, training)))
    openings = [[token] for token in Random(seed).sample(seen, min(count, len(seen)))]
    return Samples(training, openings, [sequence[:_PROBE_TOKENS] for sequence in training[:_PROBES]], held_out)
