"""Timing llama.cpp and its forks with their own tools."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from skerry.api.benchmarking import Workload

Flags = tuple[str, ...]


class PeerError(Exception):
    pass


def repetitions(workload: Workload) -> int:
    """A short workload runs twice, and the second run counts. Skerry is timed by the same rule."""
    return 2 if workload.length * workload.batch < 2048 else 1


@dataclass(frozen=True)
class Peer:
    name: str
    bench: Path
    model: Path
    threads: int
    is_ik: bool  # ik_llama.cpp spells several flags differently
    usage: str
    gpu_layers: int = 0

    @classmethod
    def at(cls, bench: Path, model: Path, threads: int) -> "Peer":
        usage = subprocess.run([bench, "--help"], capture_output=True, text=True).stdout
        is_ik = "--run-time-repack" in usage
        return cls("ik_llama.cpp" if is_ik else "llama.cpp", bench, model, threads, is_ik, usage)

    @property
    def batched_bench(self) -> Path:
        return self.bench.with_name("llama-batched-bench")

    def axes(self, workload: Workload) -> list[list[Flags]]:
        """The choices for each setting that may change the speed."""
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
        if workload.kind == "prompt" and workload.tokens > 128:
            sizes = [512, *(size for size in (128, 256, 2048) if size < workload.tokens)]
            axes += [[("-ub", str(size)) for size in sizes]]
        return axes

    def best_settings(self, workload: Workload) -> list[Flags]:
        """The two fastest that a search of one axis at a time finds. Two, because a single timing may mislead."""
        axes, rates = self.axes(workload), {}
        best = tuple(choices[0] for choices in axes)
        for index, choices in enumerate(axes):
            for choice in choices:
                setting = (*best[:index], choice, *best[index + 1 :])
                if setting not in rates:
                    try:
                        rates[setting] = self.tokens_per_second(workload, sum(setting, ()))
                    except PeerError as error:
                        rates[setting], failure = 0, error
            best = max(rates, key=rates.get)
        if not rates[best]:
            raise failure
        return [sum(setting, ()) for setting in sorted(rates, key=rates.get, reverse=True)[:2] if rates[setting]]

    def tokens_per_second(self, workload: Workload, flags: Flags) -> float:
        if workload.batch > 1:
            return self._batched(workload, flags)
        if workload.kind == "prompt":
            shape = ("-p", workload.tokens, "-n", 0)
        elif workload.depth and self.is_ik:
            shape = ("-p", 0, "-n", 0, "-gp", f"{workload.depth},{workload.tokens}")
        else:
            shape = ("-p", 0, "-n", workload.tokens, *(("-d", workload.depth) if workload.depth else ()))
        output = self._run(self.bench, *shape, *flags, "-r", repetitions(workload), "-o", "json").stdout
        return json.loads(output[output.index("[\n") :])[-1]["samples_ts"][-1]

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
        command = [
            str(word) for word in (tool, "-m", self.model, "-t", self.threads, "-ngl", self.gpu_layers, *arguments)
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode:
            raise PeerError(f"{' '.join(command)} failed: {done.stderr.strip()[-300:]}")
        return done
