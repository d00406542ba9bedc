"""Timing llama.cpp and its forks with their own tools."""

import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from skerry.api.measuring.benchmarking import Workload

Flags = tuple[str, ...]
Setting = tuple[Flags, ...]  # a choice for each axis

_LONG_TOKENS = 2048
_TRIAL_CONTEXT = 1024
_CLOSE = 0.9  # a setting within this share of the best may only have been unlucky


class PeerError(Exception):
    pass


def is_long(workload: Workload) -> bool:
    """A short workload runs twice, and the second run counts. Skerry is timed by the same rule."""
    return workload.length * workload.batch > _LONG_TOKENS


def _trial(workload: Workload) -> Workload:
    """A cheaper workload of the same kind, on which to compare settings."""
    if workload.kind == "prompt":
        return Workload("prompt", _TRIAL_CONTEXT if is_long(workload) else 512)
    return replace(workload, tokens=16 if workload.batch > 1 else 32, depth=min(workload.depth, _TRIAL_CONTEXT))


@dataclass(frozen=True)
class Peer:
    name: str
    bench: Path
    model: Path
    threads: int
    is_ik: bool  # ik_llama.cpp spells several flags differently
    usage: str
    gpu_layers: int = 0
    _trials: dict[Workload, dict[Setting, float]] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def at(cls, bench: Path, model: Path, threads: int) -> "Peer":
        usage = subprocess.run([bench, "--help"], capture_output=True, text=True).stdout
        is_ik = "--run-time-repack" in usage
        return cls("ik_llama.cpp" if is_ik else "llama.cpp", bench, model, threads, is_ik, usage)

    @property
    def batched_bench(self) -> Path:
        return self.bench.with_name("llama-batched-bench")

    def axes(self, workload: Workload) -> list[list[Flags]]:
        """The choices for each setting that may change the speed. Attention's come first, and batch sizes last."""
        batched = workload.batch > 1
        if self.is_ik:
            axes = [[("-fa", "on"), ("-fa", "off")], [("-rtr",), ()]] if batched else []
            axes += [] if batched else [[(flag, "1"), (flag, "0")] for flag in ("-fa", "-rtr", "-muge")]
        else:
            axes = [[("-fa", "on"), ("-fa", "off")]]
            if batched:
                axes += [[(), ("--no-repack",)], [(), ("--kv-unified",)]]
            elif "--repack" in self.usage:
                axes += [[("--repack", "1"), ("--repack", "0")]]
        if workload.kind == "prompt":
            axes += [[("-ub", str(size)) for size in (512, 256, 128, 1024) if size <= workload.tokens]]
        return axes

    def best_settings(self, workload: Workload) -> list[Flags]:
        """The fastest in a trial, and the next if that came close."""
        rates = self._search(_trial(workload))
        best = sorted(rates, key=rates.get, reverse=True)[:2]
        return [sum(setting, ()) for setting in best if rates[setting] >= _CLOSE * rates[best[0]]]

    def quantized_cache_setting(self, workload: Workload) -> Flags:
        """Quantized values need flash attention."""
        return (*self.axes(workload)[0][0], *self.best_settings(workload)[0][2:], "-ctk", "q8_0", "-ctv", "q8_0")

    def _search(self, trial: Workload) -> dict[Setting, float]:
        """One axis at a time. A longer context takes the weights' layout from the short one's best setting."""
        if trial in self._trials:
            return self._trials[trial]
        axes, rates = self.axes(trial), {}
        best = tuple(choices[0] for choices in axes)
        if trial.length > _TRIAL_CONTEXT:
            short = self._search(_trial(Workload(trial.kind, 1)))
            best = max(short, key=short.get)
            axes = [choices if own[0] in ("-fa", "-ub") else [own] for choices, own in zip(axes, best, strict=True)]
        for index, choices in enumerate(axes):
            for choice in choices:
                setting = (*best[:index], choice, *best[index + 1 :])
                if setting not in rates:
                    try:
                        rates[setting] = self.tokens_per_second(trial, sum(setting, ()))
                    except PeerError as error:
                        rates[setting], failure = 0, error
            best = max(rates, key=rates.get)
        if not rates[best]:
            raise failure
        return self._trials.setdefault(trial, rates)

    def tokens_per_second(self, workload: Workload, flags: Flags, samples: int = 1) -> float:
        """At a depth, `samples` timings share one filling of the cache."""
        if workload.batch > 1:
            return self._batched(workload, flags)
        repeats, counted = 1 if workload.length > _TRIAL_CONTEXT else 2, 1
        if workload.kind == "prompt":
            shape = ("-p", workload.tokens, "-n", 0)
        elif workload.depth and self.is_ik:  # which refills for each timing, so it gets a long one of equal mean depth
            depth = workload.depth - (samples - 1) * workload.tokens // 2
            shape = ("-p", 0, "-n", 0, "-gp", f"{depth},{samples * workload.tokens}")
        elif workload.depth:
            shape, repeats, counted = ("-p", 0, "-n", workload.tokens, "-d", workload.depth), samples, samples
        else:
            shape = ("-p", 0, "-n", workload.tokens)
        if "--no-warmup" in self.usage:  # its warm-up is the whole prompt again
            flags += ("--no-warmup",)
        output = self._run(self.bench, *shape, *flags, "-r", repeats, "-o", "json").stdout
        return statistics.median(json.loads(output[output.index("[\n") :])[-1]["samples_ts"][-counted:])

    def _batched(self, workload: Workload, flags: Flags) -> float:
        context = workload.batch * (workload.length // 256 + 1) * 256
        shape = ("-c", context, "-npp", max(workload.depth, 1), "-ntg", workload.tokens, "-npl", workload.batch)
        done = self._run(self.batched_bench, *shape, *flags)
        lines = (done.stdout + done.stderr).splitlines()
        table = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")]
        if len(table) < 3:
            raise PeerError(f"{self.batched_bench} printed no result")
        return float(table[-1][table[0].index("S_TG t/s")])

    def _run(self, tool: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        if not tool.exists():
            raise PeerError(f"there is no {tool}")
        usual = ("-m", self.model.absolute(), "-t", self.threads, "-ngl", self.gpu_layers)
        command = [str(word) for word in (tool.absolute(), *usual, *arguments)]
        with tempfile.TemporaryDirectory() as scratch:  # ik_llama.cpp leaves a log where it runs
            done = subprocess.run(
                command, cwd=scratch, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
            )
        if done.returncode:
            raise PeerError(f"{' '.join(command)} failed: {done.stderr.strip()[-300:]}")
        return done
