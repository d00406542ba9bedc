"""From what a user calls a model to its checked tree of layers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from skerry.api.load_options import LoadOptions
from skerry.api.load_options import Source as Source
from skerry.api.placing.capacity import check_context
from skerry.api.placing.devices import Devices, choose_devices
from skerry.cache.layout import CACHE_FORMATS
from skerry.checkpoints import open_checkpoint
from skerry.checkpoints.reading import printable
from skerry.cluster import checked_address
from skerry.engine.arguments import byte_size, check_choice, check_flag, whole_number
from skerry.models import Model, build_model, check_config, check_metadata
from skerry.planning import idle_rules
from skerry.rules import Fitted, Remark, Rule, RuleFile, any_scheme_named, read_rule_file
from skerry.rules.devices import read_device_map

_MOST_WARNINGS = 8


@dataclass(frozen=True)
class ClusterOptions:
    """Each node finds the model and its own devices."""

    address: str
    source: Source
    devices: Callable[[], Devices]
    threads: int | None  # as asked


@dataclass(frozen=True)
class Opened:
    """A stored model, with the loading options checked and in their usual spelling."""

    stored: Model
    scheme: str | None
    rules: tuple[Rule, ...]  # fitted to the model, with their devices mapped
    remarks: tuple[Remark, ...]
    kv: str
    asked_context: int | None
    device: Devices
    prefix_bytes: int | None
    persisted_bytes: int
    speculate: bool
    cluster: ClusterOptions | None = None


def open_model(source: Source, scheme: str | None = None) -> Model:
    """The model as it is stored. `scheme` is only checked, so that a misspelling does not cost a download."""
    if scheme is not None:
        any_scheme_named(str(scheme))
    return build_model(open_checkpoint(source, check_config, check_metadata))


def open_with_options(source: Source, options: LoadOptions) -> Opened:
    """What needs no model is checked before a download."""
    check_choice("kv", options.kv, *CACHE_FORMATS)
    scheme = None if options.scheme is None else any_scheme_named(str(options.scheme))
    context = None if options.context is None else whole_number("context", options.context, 1)
    memory, gpu_memory = _size("memory", options.memory), _size("gpu_memory", options.gpu_memory)
    prefix_bytes = _size("prefix_cache", options.prefix_cache)
    persisted_bytes = _size("persist_cache", options.persist_cache) or 0
    speculate = check_flag("speculate", options.speculate)
    device_map = read_device_map(options.map_device)
    rule_file = open_rules(options.rules, device_map)
    threads, cluster = options.threads, None
    devices = partial(choose_devices, options.device, options.backend, threads, dict(device_map), memory, gpu_memory)
    if options.cluster is not None:
        cluster = ClusterOptions(checked_address(options.cluster), source, devices, threads)
    device = choose_devices("cpu", "auto", threads, {}, memory, gpu_memory) if cluster else devices()
    stored = open_model(source)
    check_context(stored.decoder, context)
    fitted, kv = _fitted(rule_file, stored), options.kv.lower()
    remarks = (*fitted.remarks, *(() if cluster else _needing_a_cluster(fitted.rules)))
    return Opened(
        stored, scheme, fitted.rules, remarks, kv, context, device, prefix_bytes, persisted_bytes, speculate, cluster
    )


def open_rules(path: Source | None, device_map: Mapping[str, str] = MappingProxyType({})) -> RuleFile | None:
    return None if path is None else read_rule_file(path, device_map)


def fit_rules(rule_file: RuleFile | None, model: Model) -> Fitted:
    """Warns of the rules that do nothing."""
    fitted = _fitted(rule_file, model)
    warn_of(fitted.remarks)
    return fitted


def _fitted(rule_file: RuleFile | None, model: Model) -> Fitted:
    if rule_file is None:
        return Fitted()
    fitted = rule_file.fit(model)
    return Fitted(fitted.rules, (*fitted.remarks, *idle_rules(model, fitted.rules)))


def _needing_a_cluster(rules: Sequence[Rule]) -> list[Remark]:
    origins = dict.fromkeys(rule.origin for rule in rules if rule.node)
    return [Remark(origin, "gives a node, which counts only with --cluster.") for origin in origins]


def warn_of(remarks: Sequence[Remark]) -> None:
    lines = [str(remark) for remark in remarks[:_MOST_WARNINGS]]
    if len(remarks) > len(lines):
        lines.append(f"`skerry inspect` lists all {len(remarks)} such rules.")
    for line in lines:
        logging.getLogger("skerry").warning(printable(line))


def _size(name: str, value: int | str | None) -> int | None:
    return None if value is None else byte_size(name, value)
