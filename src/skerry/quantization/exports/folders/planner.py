"""Which format each weight takes in a GPTQ, AWQ or compressed-tensors folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from skerry.errors import SkerryError
from skerry.formats import (
    BF16,
    F16,
    F32,
    FloatFormat,
    Format,
    GroupedFormat,
    GroupedScheme,
    format_name,
    grouped_scheme_named,
)
from skerry.models import Model
from skerry.planning import format_rules
from skerry.quantization.exports.folders.dialect import Dialect
from skerry.quantization.exports.folders.units import Unit, quantizable_units
from skerry.quantization.exports.output import Plan
from skerry.quantization.exports.request import Request, check_held, names_group
from skerry.rules import Rule
from skerry.weights import Weight

KERNEL_GROUPS = (32, 64, 128)  # those that GPU kernels take

Schemes: TypeAlias = Mapping[Unit, GroupedScheme | None]


def model_type(model: Model) -> FloatFormat:
    """The type in which readers compute, and keep whatever is not quantized."""
    config = model.checkpoint.metadata
    tables = (config, config.get("text_config") or {})
    stated = [table.get(key) for table in tables for key in ("dtype", "torch_dtype")]
    known = [format for name in stated for format in (BF16, F16, F32) if format.dtype == name]
    table = model.decoder.embed.table.format
    return known[0] if known else table if isinstance(table, FloatFormat) else BF16


class FolderPlanner:
    def __init__(self, model: Model, request: Request, dialect: Dialect) -> None:
        self._model, self._dialect, self._format = model, dialect, request.format
        self.floats = model_type(model)
        self.units = quantizable_units(model)
        self.unit_of = {weight: unit for unit in self.units for weight in unit.weights}
        scheme = grouped_scheme_named(request.scheme)
        assert scheme
        self.asked = self.usual = scheme
        if scheme.group and not names_group(request.scheme):
            self.usual = replace(scheme, group=self._dividing_group())

    def _dividing_group(self) -> int:
        """The largest that divides all the rows that any of them does."""
        blocks = (unit for unit in self.units if unit.role != "head" and self._is_regular(unit))
        widths = {columns for unit in blocks for _, columns in unit.shapes}
        return max(group for group in KERNEL_GROUPS if all(width % group == 0 for width in widths))

    def _is_regular(self, unit: Unit) -> bool:
        return all(self._dialect.packs(shape) and shape[1] % KERNEL_GROUPS[0] == 0 for shape in unit.shapes)

    def has_odd_shape(self, unit: Unit) -> bool:
        return unit.role != "head" and not self._is_regular(unit) and self.fitted(unit, self.usual) is None

    def unquantized(self, weight: Weight) -> FloatFormat:
        """The type in which the folder holds it if it is not quantized: the source's, if that is floats."""
        stored = self._model.stored_tensors[self._model.origin(weight).tensors[0]].format
        return stored if isinstance(stored, FloatFormat) else self.floats

    def plan(self, rules: Sequence[Rule]) -> Plan:
        deciding = format_rules(self._model, None, rules)
        self._check_rules(deciding)
        plan: dict[Weight, Format | GroupedScheme] = {
            weight: weight.format if isinstance(weight.format, FloatFormat) else self.floats for weight in deciding
        }
        for unit in self.units:
            wanted = {weight: self._wanted(unit, deciding[weight]) for weight in unit.weights}
            schemes = {weight: scheme and self.fitted(unit, scheme) for weight, scheme in wanted.items()}
            if scheme := self._common(unit, schemes):
                plan |= dict.fromkeys(unit.weights, scheme)
        if not any(isinstance(format, GroupedScheme) for format in plan.values()):
            raise SkerryError(
                f"The format {self._format} can quantize none of this model's matrices as asked. "
                "Check the rules and --group-size, or use --format gguf."
            )
        return plan

    def _wanted(self, unit: Unit, rule: Rule | None) -> GroupedScheme | None:
        if rule is None:
            return None if unit.role == "head" else self.usual
        if not isinstance(scheme := rule.format, GroupedScheme):
            return None
        # A rule that names no group has the usual one, which shrinks as the scheme's does.
        if scheme.group == KERNEL_GROUPS[-1] and any(columns % scheme.group for _, columns in unit.shapes):
            return replace(scheme, group=self._dividing_group())
        return scheme

    def _check_rules(self, deciding: dict[Weight, Rule | None]) -> None:
        """A broad rule passes over what the format leaves unquantized, but not one that asks for nothing else."""
        heeded = {id(rule) for weight, rule in deciding.items() if self._may_quantize(weight)}
        for weight, rule in deciding.items():
            if rule and rule.format and not isinstance(rule.format, FloatFormat):
                check_held(self._format, rule.format)
                if id(rule) not in heeded:
                    raise SkerryError(f"Readers of {self._format} need {weight.name} unquantized. Drop its rule.")

    def _may_quantize(self, weight: Weight) -> bool:
        return weight in self.unit_of and (weight.role != "head" or self._dialect.quantizes_head)

    def fitted(self, unit: Unit, scheme: GroupedScheme) -> GroupedScheme | None:
        """The scheme as this format's readers need it, or None if they cannot have the unit quantized."""
        if not self._may_quantize(unit.weights[0]) or not all(map(self._dialect.packs, unit.shapes)):
            return None
        if uneven := [columns for _, columns in unit.shapes if scheme.group and columns % scheme.group]:
            if not self._is_regular(unit):
                return None
            if not self._dialect.has_short_groups:
                raise SkerryError(
                    f"The format {self._format} needs whole groups, and {scheme.group} does not divide the "
                    f"{uneven[0]} columns in {unit.name}. Use a group size of {self._dividing_group()}."
                )
        if unit.role == "expert" and scheme.activations:
            scheme = replace(scheme, activations="dynamic")  # vLLM refuses experts with static scales
        return self._dialect.adapted(scheme, self.floats)

    def schemes(self, weights: Mapping[Weight, Weight]) -> Schemes:
        """What each unit's rounded weights were made from. Refuses any that the folder cannot hold."""
        formats = {old: new.format for old, new in weights.items() if not isinstance(new.format, FloatFormat)}
        for weight, format in formats.items():
            if not isinstance(format, GroupedFormat) or format.column_groups or not self._may_quantize(weight):
                raise SkerryError(f"The format {self._format} cannot hold {weight.name} as {format.name}.")
        grouped = {weight: format for weight, format in formats.items() if isinstance(format, GroupedFormat)}
        return {unit: self._scheme(unit, grouped) for unit in self.units}

    def _scheme(self, unit: Unit, formats: Mapping[Weight, GroupedFormat]) -> GroupedScheme | None:
        # A row with one scale does not show what group was asked for.
        shown = [formats[weight].group for weight in unit.weights if weight in formats and formats[weight].groups > 1]
        fits_usual = all(columns == self.usual.group for _, columns in unit.shapes)
        implied = shown[0] if shown else self.usual.group if fits_usual else None

        def scheme(format: GroupedFormat) -> GroupedScheme:
            group = implied if format.group == min(implied or format.columns, format.columns) else format.group
            rounding = format.input_rounding
            activations: Any = rounding and ("static" if rounding.static else "dynamic")
            return GroupedScheme(format.element, group, format.zero_points, activations, format.scale)

        common = self._common(unit, {w: scheme(formats[w]) if w in formats else None for w in unit.weights})
        if common:
            check_held(self._format, common)
            if self.fitted(unit, common) != common:
                raise SkerryError(f"The format {self._format} cannot hold {unit.name} as {format_name(common)}.")
        return common

    def _common(self, unit: Unit, schemes: dict[Weight, GroupedScheme | None]) -> GroupedScheme | None:
        (first, scheme), *others = schemes.items()
        for weight, other in others:
            if other != scheme:
                names = (format_name(each) if each else "unquantized" for each in (scheme, other))
                raise SkerryError(
                    f"Readers of {self._format} fuse {first.name} with {weight.name}, so they cannot be "
                    f"{' and '.join(names)}. Give one format to all of {unit.name}."
                )
        return scheme
