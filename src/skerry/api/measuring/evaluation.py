"""How well a model predicts a text, and how far it is from a reference."""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.api.loading import Prepared
from skerry.api.model import Model
from skerry.api.sources import Source
from skerry.engine.arguments import whole_number
from skerry.engine.predictions import Prediction, log_softmax
from skerry.errors import SkerryError
from skerry.progress import counted, progress_bar
from skerry.text import Tokenizer
from skerry.user_files import passages, read_lines, user_path

_WINDOW = 512
_STDIN = "-"
_PASSAGE = 1 << 18  # characters that are tokenized at a time, which bounds the tokenizer's memory
_LARGEST_LOSS = 700.0  # whose exponential is still a float

Windows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # that were predicted
    window: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None  # the mean of KL(reference ‖ model), in nats
    top1_agreement: float | None = None


def check_request(text: Source, window: int | None, max_tokens: int | None) -> None:
    """What can be refused before a model is loaded."""
    for name, value in (("window", window), ("max_tokens", max_tokens)):
        if value is not None:
            whole_number(name, value, 2)
    if text != _STDIN and (not (path := user_path("text", text)).exists() or path.is_dir()):
        raise SkerryError(f"There is no text file at {text}. Check the path.")


def evaluate(
    model: Model,
    text: Source,
    against: Model | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Cuts the text into windows, each after BOS if the model takes one, and scores all but a window's first token."""
    check_request(text, window, max_tokens)
    models = [model] if against is None else [model, against]
    window = choose_window(min(each.context for each in models), window)
    return score(model, against, read_windows(models, text, window, max_tokens), progress).result(window)


def score(model: Model, against: Model | None, windows: Windows, progress: bool) -> "Tally":
    tally, tokens = Tally(), sum(map(len, windows))
    with progress_bar(f"Evaluating a text of {tokens:,} tokens", tokens, progress) as advance:
        for ids in windows:
            tally.add(ids, log_probabilities(model, ids), log_probabilities(against, ids) if against else None)
            advance(len(ids))
    return tally


class Tally:
    """One model's sums over the windows so far."""

    def __init__(self) -> None:
        self._count = self._agreements = 0
        self._loss = self._reference_loss = self._divergence = 0.0
        self._has_reference = False

    def add(self, ids: Sequence[int], rows: Iterator[np.ndarray], reference: Iterator[np.ndarray] | None) -> None:
        """Takes a row of log probabilities from each iterator for every id but the first."""
        for target, ours in zip(ids[1:], rows, strict=True):
            self._count += 1
            self._loss -= float(ours[target])
            if reference is not None:
                theirs, self._has_reference = next(reference), True
                self._reference_loss -= float(theirs[target])
                prediction = Prediction(theirs.astype(np.float64))  # for divergences as small as F16's
                self._divergence += prediction.divergence(ours)
                self._agreements += prediction.agrees(ours)

    def result(self, window: int) -> Evaluation:
        count = self._count
        ours, theirs = (math.exp(min(loss / count, _LARGEST_LOSS)) for loss in (self._loss, self._reference_loss))
        if not self._has_reference:
            return Evaluation(count, window, ours)
        return Evaluation(count, window, ours, theirs, self._divergence / count, self._agreements / count)


def log_probabilities(model: Model, ids: Sequence[int]) -> Iterator[np.ndarray]:
    """A row that predicts each id but the first."""
    return map(log_softmax, itertools.chain.from_iterable(model.stream_logits(list(ids[:-1])) if ids[1:] else ()))


def read_windows(models: Sequence[Model | Prepared], text: Source, window: int, max_tokens: int | None) -> Windows:
    tokens = _read_tokens(models, text, max_tokens)
    opening = array("i", models[0].tokenizer.prefix[: window - 1])
    if len(opening) + len(tokens) < 2 or not tokens:
        raise SkerryError(f"{text} is too short to evaluate: it has {counted(len(tokens), 'token')}.")
    stride = window - len(opening)
    return [opening + tokens[start : start + stride] for start in range(0, len(tokens), stride)]


def choose_window(context: int, window: int | None) -> int:
    window = window or max(min(_WINDOW, context), 2)
    if window > context:
        raise SkerryError(f"A window of {window} tokens exceeds the context of {context}. Give a smaller --window.")
    return window


def _tokenizers(models: Sequence[Model | Prepared]) -> list[Tokenizer]:
    for number, model in enumerate(models, 1):
        if model.vocabulary != models[-1].vocabulary:
            raise SkerryError(
                f"These are not forms of one model: number {number} in the order given has a vocabulary of "
                f"{model.vocabulary} tokens, and the last, which is the reference if any, has {models[-1].vocabulary}."
            )
    return [model.tokenizer for model in models]


def _read_tokens(models: Sequence[Model | Prepared], text: Source, limit: int | None) -> "array[int]":
    """A special token's spelling in the file stays text."""
    tokenizers, tokens = _tokenizers(models), array("i")
    for passage in passages(read_lines(None if text == _STDIN else user_path("text", text), "the text"), _PASSAGE):
        encodings = [tokenizer.encode_shielded(tokenizer.shield(passage)) for tokenizer in tokenizers]
        if any(encoding != encodings[0] for encoding in encodings[1:]):
            raise SkerryError(
                "The models give this text different tokens, so their vocabularies differ. "
                "Compare forms of the same model."
            )
        tokens.extend(encodings[0])
        if limit is not None and len(tokens) >= limit:
            break
    return tokens[:limit]
