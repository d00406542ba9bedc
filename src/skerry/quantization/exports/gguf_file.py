"""GGUF, as one file or in shards."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

from skerry.checkpoints.atomic import check_destination, writing_to
from skerry.checkpoints.gguf_names import is_shard_of
from skerry.checkpoints.gguf_writer import PlannedTensor, padded, plan_shards, write_gguf
from skerry.errors import SkerryError
from skerry.formats import F32, FORMATS, FloatFormat, Format, GroupedScheme, bits_per_weight, row_bytes
from skerry.planning import gguf_formats, plan_formats
from skerry.planning.placement.usage import usage_metadata
from skerry.quantization.exports.gguf_metadata import model_metadata, recipe_metadata
from skerry.quantization.exports.output import Output, Plan, Recipe, Written
from skerry.quantization.exports.request import is_same
from skerry.quantization.rounding.pieces import EncodedWeights, cut
from skerry.quantization.rounding.plain import encoded
from skerry.quantization.source import model_files
from skerry.rules import Rule
from skerry.weights import Weight
from skerry.weights.parts import PickedColumns


class GgufOutput(Output):
    def check_destination(self) -> None:
        request = self.request
        with writing_to(request.path):
            sources = model_files(self.model.checkpoint)
            for path in (*self._earlier_files(), *([request.card_path] if request.card else [])):
                if any(is_same(path, source) for source in sources):
                    raise SkerryError(f"{path} is a file of the model that is being quantized. Choose another name.")
                check_destination(path, request.force)

    def plan(self, rules: Sequence[Rule] = ()) -> Plan:
        return gguf_formats(plan_formats(self.model, self.request.scheme, rules))

    def candidates(self, weight: Weight) -> Sequence[Format]:
        fitting = [f for f in FORMATS.values() if not isinstance(f, FloatFormat) and weight.shape[-1] % f.block == 0]
        return sorted(fitting, key=bits_per_weight) if self._widest[weight] in fitting else ()

    def weight_size(self, weight: Weight, format: Format | GroupedScheme) -> int:
        return padded(weight.size // weight.shape[-1] * row_bytes(_held(weight, format), weight.shape[-1]))

    def size(self, plan: Plan, recipe: Recipe) -> int:
        formats = gguf_formats(plan)
        tensors = self._tensors(formats, lambda weight: iter(()))
        return sum(shard.size for shard in plan_shards(self._header(formats, recipe), tensors, self.request.split_size))

    def encoded(self, weight: Weight, format: Format | GroupedScheme) -> Weight:
        model, format = self.model, _held(weight, format)
        if model.gguf_columns(weight) is None:
            return encoded(weight, format)
        return model.from_gguf_columns(weight, encoded(model.gguf_weight(weight), format))

    def moved_columns(self) -> dict[Weight, np.ndarray]:
        orders = {weight: self.model.gguf_columns(weight) for weight in self.model.decoder.weights}
        return {weight: order for weight, order in orders.items() if order is not None}

    def write(
        self, weights: Mapping[Weight, Weight], recipe: Recipe, threads: int, advance: Callable[[int], None]
    ) -> Written:
        request, rounded = self.request, {weight: weights.get(weight, weight) for weight in self.model.decoder.weights}
        formats = {weight: _held(weight, _rounded_format(copy)) for weight, copy in rounded.items()}
        placed = {weight: self.model.gguf_weight(weight, copy) for weight, copy in rounded.items()}
        written = [weight for weight in placed if weight.gguf_name not in request.holes]
        pieces = (piece for weight in written for piece in cut(placed[weight], formats[weight], threads))
        self.check_destination()
        earlier = self._earlier_files()
        with ThreadPoolExecutor(threads, "skerry-quantize") as pool:
            ahead = EncodedWeights(pieces, pool, threads, advance)
            tensors = self._tensors(formats, lambda weight: ahead.take(placed[weight]))
            paths = write_gguf(request.path, self._header(formats, recipe), tensors, request.force, request.split_size)
        with writing_to(request.path):
            for path in set(earlier) - set(paths):
                path.unlink(missing_ok=True)
        counts = Counter(format.name for format in formats.values())
        return Written(paths[0], sum(path.stat().st_size for path in paths), dict(counts.most_common()))

    def _earlier_files(self) -> list[Path]:
        """All that an earlier output of this name may have. None is left to be taken for the new one."""
        path = self.request.path
        if self.request.split_size is None or not path.parent.is_dir():
            return [path]
        return [path, *sorted(other for other in path.parent.iterdir() if is_shard_of(other.name, path.name))]

    @functools.cached_property
    def _widest(self) -> Plan:
        """What even this scheme leaves as floats, or as it is stored, is not for a mix to round."""
        return plan_formats(self.model, "Q8_0")

    @functools.cached_property
    def _model_metadata(self) -> dict[str, gguf.GGUFValue]:
        return model_metadata(self.model)

    def _header(self, formats: Mapping[Weight, Format], recipe: Recipe) -> dict[str, gguf.GGUFValue]:
        return (
            self._model_metadata
            | recipe_metadata(formats, recipe.scheme, recipe.settings)
            | usage_metadata(recipe.expert_counts)
        )

    def _tensors(
        self, formats: Mapping[Weight, Format], produce: Callable[[Weight], Iterator[np.ndarray]]
    ) -> list[PlannedTensor]:
        tensors = [_as_it_is(name, values) for name, values in self.model.gguf_extra_tensors().items()]
        for weight in self.model.decoder.weights:
            rows = None if weight.gguf_name in self.request.holes else functools.partial(produce, weight)
            tensors.append(PlannedTensor(weight.gguf_name, formats[weight], weight.shape, rows))
        return tensors


def _rounded_format(weight: Weight) -> Format:
    part = weight.parts[0]
    return part.source.format if isinstance(part, PickedColumns) else part.format


def _held(weight: Weight, format: Format | GroupedScheme) -> Format:
    return gguf_formats({weight: format})[weight]


def _as_it_is(name: str, values: np.ndarray) -> PlannedTensor:
    return PlannedTensor(name, F32, values.shape, lambda: iter([values.view(np.uint8)]))
