"""Calibration runs the model's matrices as Q8_0, which is three times as fast as floats, and near enough."""

from dataclasses import replace
from itertools import chain

import numpy as np

from skerry.formats import FORMATS, FloatFormat, Format, row_bytes
from skerry.layers.decoder import Decoder
from skerry.planning.suitability import Suitability
from skerry.quantization.rounding.pieces import Piece, cut_part
from skerry.quantization.rounding.plain import encoded_part
from skerry.quantization.stages import Stage, Workers
from skerry.rules import Match, Rule
from skerry.weights import Weight
from skerry.weights.parts import Derived

_QUICK_FORMAT = FORMATS["Q8_0"]


class QuickWeights:
    def __init__(self, decoder: Decoder, workers: Workers) -> None:
        suited = Suitability(decoder).suited(Rule(Match(), _QUICK_FORMAT))
        self.matrices = {w for w in suited if not w.stays_in_file and w.shape[-1] % _QUICK_FORMAT.block == 0}
        self._workers = workers

    def of(self, stage: Stage) -> dict[Weight, Weight]:
        floats = (w for w in stage.weights if w in self.matrices and isinstance(w.format, FloatFormat))
        return {weight: self.in_memory(weight, _QUICK_FORMAT) for weight in floats}

    def in_memory(self, weight: Weight, format: Format) -> Weight:
        """With no guess at its columns' importance, since that is how allocation rounds what it compares with this."""
        rows, first = np.empty((weight.size // weight.shape[-1], row_bytes(format, weight.shape[-1])), np.uint8), 0
        cuts = (cut_part(weight, encoded_part(part, format), self._workers.threads) for part in weight.parts)
        for piece in self._workers.pool.map(Piece.encode, chain.from_iterable(cuts)):
            rows[first : first + len(piece)] = piece
            first += len(piece)
        like = weight.parts[0]
        part = Derived(like.name, like.path, format, weight.shape, lambda first, stop: rows[first:stop])
        return replace(weight, parts=(part,))
