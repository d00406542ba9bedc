"""Times one workload in Skerry and in each peer, in turn, with the memory ceiling beside each timing."""

import statistics
import sys
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import skerry
from benchmarks.speed.peers import Flags, Peer, PeerError, is_long
from skerry.api.measuring.benchmarking import Workload, tokens_per_second, warm_up
from skerry.backends.cpu.ceilings import MemoryProbe

SETTLING_SECONDS = 0.05  # for Skerry's threads to stop spinning and sleep


class Row(NamedTuple):
    title: str
    workload: Workload
    kv: str = "f16"


class Sample(NamedTuple):
    tokens_per_second: float
    memory_ceiling: float  # bytes a second, just afterwards


def median_rate(samples: list[Sample]) -> float:
    return statistics.median(sample.tokens_per_second for sample in samples)


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Race:
    peers: list[Peer]
    probe: MemoryProbe
    rounds: int
    _theirs: dict[tuple[Peer, Workload], dict[Flags, list[Sample]]] = field(default_factory=dict)

    def run(self, model: skerry.Model, row: Row) -> tuple[list[Sample], dict[str, tuple[Flags, list[Sample]]]]:
        """Skerry's samples, and each peer's at its best setting.

        Against a quantized cache that may be a setting with a float16 one. A long workload runs once for each setting,
        spread over the rounds.
        """
        workload, ours = row.workload, []
        entrants = [(peer, flags) for peer in self.peers for flags in self._untimed_settings(peer, row)]
        warm_up(model, workload)
        for index in range(self.rounds):
            ours.append(self._sample(row, "Skerry", self._time_skerry(model, workload, index)))
            for peer, flags in entrants[index :: self.rounds] if is_long(workload) else entrants:
                try:
                    rate = peer.tokens_per_second(workload, flags, self.rounds)
                except PeerError as error:
                    log(f"{row.title}: {error}")
                    continue
                sample = self._sample(row, " ".join((peer.name, *flags)), rate)
                self._theirs[peer, workload].setdefault(flags, []).append(sample)
        timed = {peer.name: self._theirs[peer, workload].items() for peer in self.peers}
        return ours, {name: max(own, key=lambda each: median_rate(each[1])) for name, own in timed.items() if own}

    def _untimed_settings(self, peer: Peer, row: Row) -> list[Flags]:
        timed = self._theirs.setdefault((peer, row.workload), {})
        log(f"{row.title}: choosing the settings of {peer.name}")
        try:
            settings = peer.best_settings(row.workload)
        except PeerError as error:
            log(f"{row.title}: left out {peer.name}: {error}")
            return []
        if row.kv == "q8":
            settings.append(peer.quantized_cache_setting(row.workload))
        return [flags for flags in settings if flags not in timed]

    def _time_skerry(self, model: skerry.Model, workload: Workload, index: int) -> float:
        if workload.depth:  # every round continues the same prompt, which stays in the prefix cache
            return tokens_per_second(model, workload, reuse_prefix=True)
        if not is_long(workload):
            tokens_per_second(model, workload, seed=2 * index)
        return tokens_per_second(model, workload, seed=2 * index + 1)

    def _sample(self, row: Row, entrant: str, rate: float) -> Sample:
        time.sleep(SETTLING_SECONDS)
        sample = Sample(rate, self.probe.bytes_per_second())
        log(f"{row.title}: {rate:.1f} beside {sample.memory_ceiling / 1e9:.0f} GB/s, {entrant}")
        time.sleep(SETTLING_SECONDS)
        return sample
