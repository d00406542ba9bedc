"""How well a model predicts a text, and how far it is from a reference."""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skerry.api.loading import Prepared
from skerry.api.model import Model
from skerry.api.sources import Source
from skerry.engine.arguments import whole_number
from skerry.errors import SkerryError
from skerry.progress import counted, progress_bar
from skerry.text import Tokenizer

_WINDOW = 512
_PASSAGE = 1 << 18  # characters that are tokenized at a time, which bounds the tokenizer's memory
_LARGEST_LOSS = 700.0  # whose exponential is still a float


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
    if not Path(text).exists() or Path(text).is_dir():
        raise SkerryError(f"There is no text file at {text}. Check the path.")


def check_models(models: Sequence[Prepared], text: Source, window: int | None) -> None:
    """What can be refused before a model is quantized."""
    _choose_window(models, window)
    _tokenizers(models)
    if Path(text).is_file():  # a pipe can be read only once
        _read_tokens(models, Path(text), 2)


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
    window = _choose_window(models, window)
    tokens = _read_tokens(models, Path(text), max_tokens)
    opening = model.tokenizer.prefix[: window - 1]
    stride = window - len(opening)
    count, losses, divergence, agreements = 0, np.zeros(len(models)), 0.0, 0
    if len(opening) + len(tokens) < 2 or not tokens:
        raise SkerryError(f"{text} is too short to evaluate: it has {counted(len(tokens), 'token')}.")
    with progress_bar(f"Evaluating a text of {len(tokens):,} tokens", len(tokens), progress) as advance:
        for start in range(0, len(tokens), stride):
            ids = opening + tokens[start : start + stride].tolist()
            for target, *rows in zip(ids[1:], *(_log_probabilities(each, ids[:-1]) for each in models), strict=True):
                count += 1
                losses -= [row[target] for row in rows]
                if against is not None:
                    ours, theirs = rows
                    divergence += float((np.exp(theirs) * (theirs - ours)).sum())
                    agreements += int(ours.argmax() == theirs.argmax())
            advance(len(ids) - len(opening))
    perplexities = [math.exp(min(loss / count, _LARGEST_LOSS)) for loss in losses]
    if against is None:
        return Evaluation(count, window, perplexities[0])
    return Evaluation(count, window, perplexities[0], perplexities[1], max(divergence / count, 0), agreements / count)


def _log_probabilities(model: Model, ids: list[int]) -> Iterator[np.ndarray]:
    for row in itertools.chain.from_iterable(model.stream_logits(ids) if ids else ()):
        shifted = row - row.max()
        yield shifted - np.log(np.exp(shifted).sum())


def _choose_window(models: Sequence[Model | Prepared], window: int | None) -> int:
    context = min(each.context for each in models)
    window = window or max(min(_WINDOW, context), 2)
    if window > context:
        raise SkerryError(f"A window of {window} tokens exceeds the context of {context}. Give a smaller --window.")
    return window


def _tokenizers(models: Sequence[Model | Prepared]) -> list[Tokenizer]:
    if models[0].vocabulary != models[-1].vocabulary:
        raise SkerryError(
            f"The model has a vocabulary of {models[0].vocabulary} tokens, and the reference one of "
            f"{models[-1].vocabulary}. Compare two forms of the same model."
        )
    return [model.tokenizer for model in models]


def _read_tokens(models: Sequence[Model | Prepared], path: Path, limit: int | None) -> "array[int]":
    """A special token's spelling in the file stays text."""
    tokenizers, tokens = _tokenizers(models), array("i")
    try:
        with path.open(encoding="utf-8-sig") as file:
            while (limit is None or len(tokens) < limit) and (passage := file.read(_PASSAGE) + file.readline(_PASSAGE)):
                encodings = [tokenizer.encode_shielded(tokenizer.shield(passage)) for tokenizer in tokenizers]
                if encodings[0] != encodings[-1]:
                    raise SkerryError(
                        "The model and the reference give this text different tokens, so their vocabularies differ. "
                        "Compare two forms of the same model."
                    )
                tokens.extend(encodings[0])
    except UnicodeDecodeError:
        raise SkerryError(f"{path} is not UTF-8 text. Convert it, for example with iconv.") from None
    except OSError as error:
        raise SkerryError(f"Cannot read {path}: {error.strerror}.") from None
    return tokens[:limit]
