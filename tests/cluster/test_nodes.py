"""Real Ray nodes on loopback. All tests share one cluster: the head `a`, and `b`, which has a cache of its own."""

import itertools
import os
import shutil
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import skerry
from benchmarks.cluster.nodes import LoopbackCluster
from skerry import SkerryError
from skerry.api.sources import open_model
from skerry.server.limits import Limits
from tests import waiting
from tests.api.tiny_chat import save_chat_model
from tests.models.variants.hybrid import HYBRID
from tests.server.harness import Served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters only on Linux")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
PROMPTS = [[token, 2 * token, 9] * (9 * token) for token in range(1, 7)]

until = partial(waiting.until, nap=0.05)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    kinds = ["linear_attention", *HYBRID["layer_types"]]  # so that the first half has no pages
    save_chat_model(folder, architecture="qwen3_next", **HYBRID | {"num_hidden_layers": 4, "layer_types": kinds})
    return folder


@pytest.fixture(scope="module")
def shared():
    with LoopbackCluster() as nodes:
        nodes.start("a")
        yield nodes


@pytest.fixture
def cluster(shared, tmp_path_factory):
    cache, kernels = tmp_path_factory.getbasetemp() / "cache of b", Path(os.environ["SKERRY_CACHE"], "kernels")
    if not cache.exists():
        cache.mkdir()
        kernels.mkdir(parents=True, exist_ok=True)
        (cache / "kernels").symlink_to(kernels)

    def start_b():
        shared.start("b", SKERRY_CACHE=str(cache))

    if "b" not in shared.names:
        start_b()
    return SimpleNamespace(nodes=shared, address=shared.address, cache_of_b=cache, start_b=start_b)


def stages(cluster, title="ray::Stage", nodes=None):
    found = []
    for process in (each for name in nodes or cluster.nodes.names for each in cluster.nodes.processes(name)):
        with suppress(psutil.NoSuchProcess):
            found += [process] if "".join(process.cmdline()).startswith(title) else []
    return found


def test_a_hybrid_model_gives_what_one_process_gives_and_each_node_quantizes_its_half(cluster, hybrid):
    import ray

    options = {"scheme": "Q8_0", "kv": "q8", "threads": 1}
    sampled = {"max_tokens": 12, "seed": 3, "repetition_penalty": 1.3, "top_p": 0.9}
    with skerry.load(hybrid, **options) as one, skerry.load(hybrid, cluster=cluster.address, **options) as two:
        assert two.device == "b/cpu + a/cpu"  # the logits are made on this process's node
        assert two.generate_batch(PROMPTS, **GREEDY) == one.generate_batch(PROMPTS, **GREEDY)
        again = two.generate(PROMPTS[5], **sampled)
        assert again == one.generate(PROMPTS[5], **sampled)
        assert again.cached_tokens == 128
        np.testing.assert_array_equal(two.logits(PROMPTS[5]), one.logits(PROMPTS[5]))
        until(lambda: len(two.fired_experts()) == len(one.fired_experts()))
        whole = one.placement.shares[0].weight_bytes
        assert all(0.35 < share.weight_bytes / whole < 0.65 for share in two.placement.shares)
        assert len(stages(cluster)) == 2
    (part,) = cluster.cache_of_b.glob("models/*/*.gguf")
    written = {weight.layer for weight in open_model(part).decoder.weights if weight.parts[0].rows(0, 1).any()}
    assert written == {None, 0, 1}
    assert not ray.is_initialized()
    until(lambda: not stages(cluster))


@pytest.mark.real_weights
def test_granite_gives_the_tokens_of_one_process_and_each_node_holds_about_half(cluster):
    prompts = ["The capital of France is", "def fibonacci(n):"]
    with skerry.load(GRANITE, threads=1) as one:
        expected, whole = one.generate_batch(prompts, **GREEDY), one.placement.shares[0].weight_bytes
    with skerry.load(GRANITE, cluster=cluster.address, context=256) as two:
        assert two.generate_batch(prompts, **GREEDY) == expected
        held = [process.memory_full_info().uss / whole for process in stages(cluster)]
    assert "Paris" in expected[0].text
    assert len(held) == 2 and all(0.4 < share < 0.68 for share in held), held  # with Python, Ray and the tied table


@pytest.mark.parametrize("listens", [False, True])
def test_an_address_where_ray_does_not_answer_is_refused(shared, hybrid, listens, monkeypatch):
    monkeypatch.setattr("skerry.cluster.connection._CONNECTING_SECONDS", 0.2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        if listens:
            unheard.listen()
        with pytest.raises(SkerryError, match=r"No Ray cluster answers at 127\.0\.0\.1"):
            skerry.load(hybrid, cluster=f"127.0.0.1:{unheard.getsockname()[1]}")


def test_a_node_without_the_same_model_or_code_is_named_and_the_programs_connection_stays(
    cluster, hybrid, tmp_path, monkeypatch
):
    import ray

    from skerry.cluster.copies import Original
    from skerry.cluster.rounding import ClusterRounder

    with open(shutil.copytree(hybrid, tmp_path / "other") / "model.safetensors", "r+b") as file:  # noqa: PTH123
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))
    original = Original.of(hybrid, model := open_model(hybrid))
    with ray.init(cluster.address, log_to_driver=False):
        monkeypatch.chdir(hybrid.parent)
        with pytest.raises(SkerryError, match=r"On node [ab] \(127\.0\.0\.1\): it cannot read the model"):
            skerry.load(f"/proc/self/cwd/{hybrid.name}", cluster=cluster.address)  # a path that only we can follow
        for change, message in (({"source": str(tmp_path / "other")}, "differs"), ({"code": ""}, "another version")):
            with pytest.raises(SkerryError, match=f"On node b .*{message}"):
                ClusterRounder(replace(original, **change), model, 1).check_nodes()
        with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(SkerryError, match="cannot also join"):
            skerry.load(hybrid, cluster=f"127.0.0.1:{other.getsockname()[1]}")
        assert ray.is_initialized()
        until(lambda: not stages(cluster))


def test_a_node_that_dies_fails_the_request_and_serving_resumes_when_it_is_back(cluster, hybrid, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text("- {match: {layers: 3}, node: b}")
    with skerry.load(hybrid, cluster=cluster.address, rules=rules) as model, Served(model, Limits()) as served:

        def ask(**options):
            return served.http.post("/v1/completions", json={"prompt": "Hello", **GREEDY, **options}, timeout=None)

        assert [stage.positions for stage in model.placement.stages] == [range(4), range(4, 6)]
        before = ask().json()["choices"]
        line = model._engine.check_open().line()
        submit, steps = line.submit, itertools.count()
        line.submit = lambda orders: (next(steps) == 5 and cluster.nodes.kill("b"), submit(orders))[1]
        assert "lost node b" in ask(max_tokens=400, stream=True).text
        for refusal in (served.http.get("/health"), ask()):
            assert refusal.status_code == 503 and "lost node b" in refusal.json()["error"]["message"]
        with Served(model, Limits(), key="secret") as guarded:
            assert "lost a node" in guarded.http.get("/health").text
        cluster.start_b()
        until(lambda: served.http.get("/health").status_code == 200)
        assert ask().json()["choices"] == before


def test_a_machine_that_falls_silent_fails_the_request_and_the_other_takes_over(cluster, hybrid, monkeypatch):
    with skerry.load(hybrid, cluster=cluster.address) as model:
        before, stream = model.generate(PROMPTS[5], **GREEDY), model.stream([1], max_tokens=400, ignore_eos=True)
        next(stream)
        cluster.nodes.freeze("b")
        monkeypatch.setattr("skerry.cluster.line._SILENT_SECONDS", 3)
        with pytest.raises(SkerryError, match=r"lost node b .* silent"):
            list(stream)
        monkeypatch.undo()
        cluster.nodes.kill("b")
        until(lambda: not model.outage)
        assert (model.device, model.threads, len(model.placement.shares)) == ("a/cpu", 1, 1)
        assert model.generate(PROMPTS[5], **GREEDY) == before


def test_quantizing_retries_the_layer_of_a_killed_node_and_gives_the_same_bytes(cluster, hybrid, tmp_path, monkeypatch):
    import ray

    from skerry.cluster.rounding import ClusterRounder

    options = {"scheme": "Q4_0", "calibration_tokens": 256, "threads": 1, "progress": False}
    skerry.quantize(hybrid, tmp_path / "one.gguf", **options)
    submit, rounded_on_b = ClusterRounder._submit, []

    def is_done(task):
        return ray.wait([task], timeout=0, fetch_local=False)[0]  # its result is then lost with the node

    def kill_b_in_its_first_task(self, node, *arguments):
        task = submit(self, node, *arguments)
        if node.name == "b" and "b" in cluster.nodes.names:
            until(lambda: stages(cluster, "ray::_round", ["b"]) or is_done(task), nap=0.01)
            cluster.nodes.kill("b")
            rounded_on_b.append(task)
        return task

    monkeypatch.setattr(ClusterRounder, "_submit", kill_b_in_its_first_task)
    monkeypatch.setattr("skerry.quantization.pipeline.round_here", None)
    skerry.quantize(hybrid, tmp_path / "two.gguf", cluster=cluster.address, **options)
    assert rounded_on_b
    assert {path.name for path in cluster.cache_of_b.iterdir()} <= {"kernels", "models", "usage", "checked"}
    assert (tmp_path / "two.gguf").read_bytes() == (tmp_path / "one.gguf").read_bytes()
