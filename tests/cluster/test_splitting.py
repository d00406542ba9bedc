"""Which node takes which layers, and what is checked before Ray is needed."""

import itertools
import random
import sys

import pytest
from typer.testing import CliRunner

import skerry
from skerry import SkerryError
from skerry.api.inspection import inspect
from skerry.api.sources import fit_rules, open_model, open_rules
from skerry.cli.commands import app
from skerry.cluster import checked_address
from skerry.cluster.splitting import Node, Pin, evened, pins_of, split
from tests.rules.support import read_rules
from tests.tiny import save_tiny

A, B, C = NODES = [Node(name, name, f"{name}.example", f"10.0.0.{n}", 1, None) for n, name in enumerate("abc", 1)]


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, "granitemoe", tie_word_embeddings=request.param)
    return folder


def ruled(folder, tmp_path, rules):
    (path := tmp_path / "rules.yaml").write_text(rules)
    model = open_model(folder)
    pins = pins_of(model.decoder, fit_rules(open_rules(path), model).rules, NODES)
    return {node.name: list(blocks) for node, blocks in split([1] * 3, dict.fromkeys(NODES, 1), pins)}


def test_layers_follow_the_nodes_memory_and_like_nodes_get_like_stages():
    assert split([1] * 24, {A: 30, B: 10}, {}) == [(A, range(18)), (B, range(18, 24))]
    assert split([1] * 24, evened({A: 100, B: 85}), {}) == [(A, range(12)), (B, range(12, 24))]
    assert split([1] * 23 + [3], {A: 1, B: 1}, {}) == [(A, range(13)), (B, range(13, 24))]
    assert split([1] * 4, {A: 100, B: 0, C: 100}, {}) == [(A, range(2)), (C, range(2, 4))]


def test_any_pins_are_kept_and_each_node_has_one_run():
    rng = random.Random(0)
    for _ in range(300):
        blocks, named = rng.randint(6, 20), rng.sample(NODES, rng.randint(0, 3))
        ends = sorted(rng.sample(range(blocks), 2 * len(named)))
        pins = {block: Pin(named[place // 2], "") for place, block in enumerate(ends)}
        stages = split([rng.randint(1, 9) for _ in range(blocks)], {n: rng.randint(0, 9) for n in NODES}, pins)
        assert list(itertools.chain(*(run for _, run in stages))) == list(range(blocks))
        assert len(dict(stages)) == len(stages)
        assert all(block in dict(stages)[pin.node] for block, pin in pins.items())


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("- {match: {layers: 0-1}, node: C}\n- {match: {}, node: 10.0.0.1}", {"c": [0, 1], "a": [2]}),
        ("- {match: {layers: 1}, node: a.example}", {"b": [0], "a": [1], "c": [2]}),
        ("- {match: {role: head}, node: a}", {"b": [0], "c": [1], "a": [2]}),
        ("- {match: {role: embedding}, node: c}", {"c": [0], "a": [1], "b": [2]}),
    ],
)
def test_rules_name_nodes(folder, tmp_path, rules, expected):
    assert ruled(folder, tmp_path, rules) == expected


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("- {match: {}, node: d}", "rules.yaml:1 names the node d.*The nodes are a, b, c"),
        ("- {match: {role: expert}, node: a}\n- {match: {}, node: b}", "layer 0 on node b.*run together"),
        ("- {match: {layers: 1}, node: a}\n- {match: {}, node: b}", "node b .* layers 0 and 2.*unbroken"),
        ("- {match: {}, node: [a, b]}", "line 1: node needs one value"),
    ],
)
def test_rules_that_cannot_be_followed_are_refused(folder, tmp_path, rules, message):
    with pytest.raises(SkerryError, match=message):
        ruled(folder, tmp_path, rules)


def test_a_node_is_read_as_text_and_is_reported_without_a_cluster(folder, tmp_path):
    (tmp_path / "in.yaml").write_text("- {match: {layers: 0}, node: 010}")
    assert [rule.node for rule in read_rules(tmp_path / "in.yaml")] == ["010"]
    (remark,) = inspect(folder, rules=tmp_path / "in.yaml").idle_rules
    assert "only with --cluster" in remark.problem


def test_addresses_and_a_missing_extra_are_checked_before_the_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", pytest)  # any module will do, where Ray is not installed
    given = [" Head:80 ", "head", "[::1]:7", "AUTO"]
    assert list(map(checked_address, given)) == ["head:80", "head:6379", "[::1]:7", "auto"]
    for bad in ("", "ray://head:10001", "head:port", "head:99999", ":6379", "head:6379/x", 6379):
        with pytest.raises(SkerryError, match="address that `ray start --head` printed"):
            skerry.load("missing.gguf", cluster=bad)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SkerryError, match="`cluster` extra"):
        skerry.quantize("missing.gguf", "out.gguf", cluster="127.0.0.1:6379")


def test_profiling_a_cluster_is_refused_before_the_model_is_opened():
    done = CliRunner().invoke(app, ["bench", "missing.gguf", "--profile", "--cluster", "auto"])
    assert isinstance(done.exception, SkerryError) and "--profile times the CPU's own kernels" in str(done.exception)
