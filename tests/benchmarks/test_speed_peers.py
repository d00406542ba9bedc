"""The speed benchmark's handling of peers, against a stand-in for llama-bench."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.speed.peers import Peer, PeerError
from skerry.api.measuring.benchmarking import Workload

DEEP = Workload("generate", 64, depth=4096)


@pytest.fixture
def runs(monkeypatch):
    """Repacking loses, and flash attention wins only at a depth. A run's first timing is slow, as a cold one is."""
    commands = []

    def run(peer, tool, *arguments):
        flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
        commands.append(flags)
        if flags.get("-ub") == "256":
            raise PeerError("no memory")
        rate = (50 if flags.get("--repack") == "1" else 100) * (
            2 if (flags.get("-fa") == "on") == ("-d" in flags) else 1
        )
        samples = [rate / 2, *[rate] * (flags["-r"] - 1)]
        return SimpleNamespace(stdout="a warning\n" + json.dumps([{"samples_ts": samples}], indent=1))

    monkeypatch.setattr(Peer, "_run", run)
    return commands


def peer(is_ik=False):
    return Peer("peer", Path("llama-bench"), Path("model.gguf"), 2, is_ik, "--repack")


def test_settings_are_searched_once_and_never_at_the_full_depth(runs):
    llama = peer()
    assert llama.best_settings(DEEP) == [("-fa", "on", "--repack", "0")]
    searched = len(runs)
    assert llama.best_settings(Workload("generate", 128)) == [("-fa", "off", "--repack", "0")]
    assert llama.quantized_cache_setting(DEEP) == ("-fa", "on", "--repack", "0", "-ctk", "q8_0", "-ctv", "q8_0")
    assert len(runs) == searched
    assert max(flags.get("-d", 0) for flags in runs) == 1024


def test_a_close_second_is_kept_and_a_failed_setting_is_not(runs):
    assert [flags[-1] for flags in peer().best_settings(Workload("prompt", 29))] == ["512", "128"]


def test_timings_at_a_depth_share_one_filling_of_the_cache(runs):
    assert peer().tokens_per_second(DEEP, (), samples=3) == 100
    peer(is_ik=True).tokens_per_second(DEEP, (), samples=3)
    assert [(flags.get("-d"), flags.get("-gp"), flags["-r"]) for flags in runs] == [
        (4096, None, 3),
        (None, "4032,192", 1),
    ]
