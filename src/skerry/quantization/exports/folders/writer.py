"""A Hugging Face folder in GPTQ, AWQ or compressed-tensors form."""

import logging
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from skerry.checkpoints.atomic import atomic_folder, writing_to
from skerry.checkpoints.folder import CONFIG
from skerry.checkpoints.safetensors_writer import Bundle, Shards, TensorInfo, json_file
from skerry.errors import SkerryError
from skerry.formats import FloatFormat, Format, GroupedFormat, GroupedScheme
from skerry.layouts.gptq import ELEMENTS
from skerry.models import Model
from skerry.models.interleaved_experts import HALVING_METHODS, WRITER_VERSION
from skerry.quantization.exports.folders import awq, compressed_tensors, gptq, listing
from skerry.quantization.exports.folders.contents import folder_tensors, is_quantized
from skerry.quantization.exports.folders.destination import WRITER, WRITER_KEY, check_folder
from skerry.quantization.exports.folders.dialect import Dialect
from skerry.quantization.exports.folders.planner import FolderPlanner, Schemes
from skerry.quantization.exports.folders.stacking import left_unstacked, with_floats_stacked
from skerry.quantization.exports.output import Output, Plan, Recipe, Written
from skerry.quantization.exports.request import Request
from skerry.quantization.rounding.pieces import EncodedWeights, cut_part
from skerry.quantization.rounding.plain import encoded, grouped_format
from skerry.quantization.source import companions
from skerry.rules import Rule
from skerry.weights import Part, Weight
from skerry.weights.parts import Derived

_DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {"gptq": gptq.Gptq(), "awq": awq.Awq(), "compressed-tensors": compressed_tensors.CompressedTensors()}
)
_Rows = Callable[[Part], Iterator[np.ndarray]]


class FolderOutput(Output):
    def __init__(self, model: Model, request: Request) -> None:
        if model.checkpoint.kind == "gguf":
            raise SkerryError(
                f"A {request.format} folder needs the config and tokenizer files that a GGUF file lacks. "
                "Quantize the model's Hugging Face folder, or use --format gguf."
            )
        super().__init__(model, request)
        self._dialect = _DIALECTS[request.format]
        self._planner = FolderPlanner(model, request, self._dialect)
        self._halves = model.interleaves_experts and request.format in HALVING_METHODS
        self._place = Path(os.path.realpath(request.path))  # a link to a folder stays a link
        self._warned: set[str] = set()

    def check_destination(self) -> None:
        with writing_to(self.request.path):
            check_folder(self._place, self.model.checkpoint, self.request.force)

    def plan(self, rules: Sequence[Rule] = ()) -> Plan:
        plan = self._planner.plan(rules)
        weights = _outlined(plan)
        schemes = self._planner.schemes(weights)
        self._configs(schemes)  # refuses what the config cannot say
        self._warn(schemes, self._tensors(weights))
        return plan

    def candidates(self, weight: Weight) -> Sequence[GroupedScheme]:
        planner, usual = self._planner, self._planner.usual
        if (
            weight not in planner.unit_of
            or weight.role == "head"
            or usual.activations
            or not self._dialect.mixes_schemes
        ):
            return ()
        fitted = (planner.fitted(planner.unit_of[weight], replace(usual, element=each)) for each in ELEMENTS.values())
        return list(filter(None, fitted))

    def together(self, weight: Weight) -> Sequence[Weight]:
        if weight.role == "expert" and self._dialect.transformers_unpacks and not self.model.experts_stay_fused:
            return [each for each in self._planner.unit_of if each.role == "expert"]
        return self._planner.unit_of[weight].weights if weight in self._planner.unit_of else (weight,)

    def weight_size(self, weight: Weight, format: Format | GroupedScheme) -> int:
        *stack, columns = weight.shape
        if isinstance(format, GroupedScheme):
            tensors = self._dialect.tensors("", stack[-1], grouped_format(format, columns, 1.0))
            return math.prod(stack[:-1]) * sum(info.nbytes for info in tensors)
        return weight.size * self._planner.unquantized(weight).block_bytes

    def size(self, plan: Plan, recipe: Recipe) -> int:
        weights = _outlined(plan)
        tensors = self._tensors(weights)
        schemes = self._planner.schemes(weights)
        return self._size(self._shards(tensors, recipe, lambda part: iter(())), self._configs(schemes))

    def encoded(self, weight: Weight, format: Format | GroupedScheme) -> Weight:
        return weight if format == weight.format else encoded(weight, format)

    def write(
        self, weights: Mapping[Weight, Weight], recipe: Recipe, threads: int, advance: Callable[[int], None]
    ) -> Written:
        weights, every = {old: new for old, new in weights.items() if new is not old}, self.model.decoder.weights
        schemes = self._planner.schemes(weights)
        configs, tensors = self._configs(schemes), self._tensors(weights)
        self._warn(schemes, tensors)
        pieces = (piece for part in tensors.values() for piece in cut_part(part, part, threads))
        values = sum(math.prod(part.shape) for part in tensors.values())
        advance = _rescaled(advance, values, sum(weight.size for weight in every))
        with ThreadPoolExecutor(threads, "skerry-quantize") as pool:
            shards = self._shards(tensors, recipe, EncodedWeights(pieces, pool, threads, advance).take)
            size = self._size(shards, configs)
            with atomic_folder(self._place, size, self.check_destination) as folder:
                for name, source in companions(self.model.checkpoint).items():
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(source, folder / name)
                for name, text in configs.items():
                    (folder / name).write_bytes(text)
                shards.write(folder)
        formats = Counter(
            (weights[weight].format if is_quantized(weights.get(weight)) else self._planner.unquantized(weight)).name
            for weight in every
        )
        return Written(self.request.path, size, dict(formats.most_common()))

    def _tensors(self, weights: Mapping[Weight, Weight]) -> Mapping[str, Part]:
        tensors = folder_tensors(self.model, weights, self._planner.floats, self._halves)
        if not self._dialect.transformers_unpacks:
            return tensors
        return with_floats_stacked(self.model, tensors, self.request.split_size)

    def _warn(self, schemes: Schemes, tensors: Mapping[str, Part]) -> None:
        caveats = listing.caveats(self.model, self._dialect, self._planner, schemes)
        if self._dialect.transformers_unpacks and (name := left_unstacked(self.model, tensors)):
            caveats.append(f"transformers will not load this folder, since it expects {name} to be quantized.")
        for caveat in caveats:
            if caveat not in self._warned:
                self._warned.add(caveat)
                logging.getLogger("skerry").warning(caveat)

    def _configs(self, schemes: Schemes) -> dict[str, bytes]:
        quantization = self._dialect.config(listing.listed_modules(self.model, schemes))
        config = {**self.model.checkpoint.metadata, "quantization_config": quantization}
        if self._halves:
            config.pop(str(WRITER_VERSION.config_key), None)  # an old one would say that they are not halves
        if text := config.get("text_config"):
            config["text_config"] = {key: value for key, value in text.items() if key != "quantization_config"}
        copy = {self._dialect.config_file: json_file(quantization)} if self._dialect.config_file else {}
        return {CONFIG: json_file(config), **copy}

    def _size(self, shards: Shards, configs: Mapping[str, bytes]) -> int:
        copied = sum(path.stat().st_size for path in companions(self.model.checkpoint).values())
        return shards.size + sum(map(len, configs.values())) + copied

    def _shards(self, tensors: Mapping[str, Part], recipe: Recipe, rows: _Rows) -> Shards:
        symmetric = not any(isinstance(p.format, GroupedFormat) and p.format.zero_points for p in tensors.values())

        def bundle(name: str, part: Part) -> Bundle:
            format = part.format
            if not isinstance(format, GroupedFormat):
                return Bundle([TensorInfo(name, format.name, part.shape)], lambda: ([piece] for piece in rows(part)))
            return Bundle(
                self._dialect.tensors(name.removesuffix(".weight"), part.shape[0], format),
                lambda: iter([self._dialect.arrays(np.concatenate(list(rows(part))), format, symmetric)]),
            )

        notes = {WRITER_KEY: WRITER, "scheme": recipe.scheme or "mixed"}
        notes |= {f"{WRITER}.{key}": str(value) for key, value in recipe.settings.items()}
        return Shards([bundle(*item) for item in tensors.items()], notes, self.request.split_size)


def _outlined(plan: Plan) -> dict[Weight, Weight]:
    """The quantized weights' formats and shapes, without their bytes."""

    def outline(weight: Weight, format: Format | GroupedScheme) -> Weight:
        if isinstance(format, GroupedScheme):
            format = grouped_format(format, weight.shape[-1], 1.0)
        part = weight.parts[0]
        return replace(weight, parts=(Derived(part.name, part.path, format, weight.shape, lambda *_: np.empty(0)),))

    return {weight: outline(weight, format) for weight, format in plan.items() if not isinstance(format, FloatFormat)}


def _rescaled(advance: Callable[[int], None], total: int, reported: int) -> Callable[[int], None]:
    """A folder also holds tensors that the decoder, by whose size progress is counted, does not use."""
    done = 0

    def step(amount: int) -> None:
        nonlocal done
        advance((done + amount) * reported // total - done * reported // total)
        done += amount

    return step
