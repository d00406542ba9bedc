"""Dumps, against what hooks on transformers' modules see."""

import contextlib
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import skerry
from skerry.api.starting import dumps
from skerry.checkpoints import safetensors_writer
from tests.models.running import TOKENS, assert_same_logits
from tests.rules.support import dumped
from tests.tiny import reference_logits

PROMPT = TOKENS[:20]


def seen_by_transformers(reference):
    seen = {}

    def note(name):
        def hook(module, arguments, keywords, output):
            given = arguments[0] if arguments else keywords["hidden_states"]
            pair = given, output[0] if isinstance(output, tuple) else output
            seen[name] = [each.reshape(len(PROMPT), -1).numpy().copy() for each in pair]
            if name.endswith(".experts"):
                seen[name] += [each.numpy() for each in arguments[1:]]

        return hook

    with contextlib.ExitStack() as hooks:
        for name, module in reference.named_modules():
            if name.endswith(
                ("proj", "layernorm", "l.norm", "self_attn", "mlp", "experts", "tokens", "lm_head", ".gate")
            ):
                hooks.enter_context(module.register_forward_hook(note(name), with_kwargs=True))
        reference_logits(reference, PROMPT)
    return seen


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}], ids=["cpu", "torch"])
def test_every_part_equals_transformers(tiny, rule_file, tmp_path, options):
    source, folder = tiny("qwen3-moe"), tmp_path / "new" / "dumps é"
    with skerry.load(
        source.folder, rules=rule_file(f"- {{match: {{}}, dump: '{folder}'}}"), threads=1, **options
    ) as model:
        assert_same_logits(model.logits(PROMPT), source.logits[: len(PROMPT)])
    parts, expected = dumped(folder), seen_by_transformers(source.reference)
    assert parts.keys() == expected.keys()
    for name, tensors in parts.items():
        assert tensors["tokens"].tolist() == PROMPT and tensors["positions"].tolist() == list(range(len(PROMPT)))
        np.testing.assert_allclose(tensors["output"], expected[name][1], atol=4e-3, err_msg=name)
        if name != "model.embed_tokens":
            np.testing.assert_allclose(tensors["input"], expected[name][0], atol=4e-3, err_msg=name)
        if name.endswith(".experts"):
            assert np.array_equal(tensors["experts"], expected[name][2])
            np.testing.assert_allclose(tensors["weights"], expected[name][3], atol=4e-3)


def test_only_matched_parts_are_written_and_nothing_is_replaced(tiny, rule_file, tmp_path):
    folder, source = tmp_path / "dumps", tiny("granite").folder
    path = rule_file(f"- {{match: {{name: ['*.1.*v_proj*', model.norm]}}, dump: '{folder}'}}")
    with skerry.load(source, threads=1) as model:
        expected = model.generate_batch([PROMPT, PROMPT[:3]], max_tokens=2, temperature=0)
    with skerry.load(source, rules=path, threads=1) as model:
        assert model.generate_batch([PROMPT, PROMPT[:3]], max_tokens=2, temperature=0) == expected
    first, second = dumped(folder), dumped(folder, 1)
    assert first.keys() == second.keys() == {"model.layers.1.self_attn.v_proj", "model.norm"}
    assert sorted(first["model.norm"]["positions"]) == [2, len(PROMPT) - 1]  # only rows that need logits get that far
    assert sorted(np.bincount(first["model.layers.1.self_attn.v_proj"]["sequences"])) == [3, len(PROMPT)]
    assert sorted(second["model.norm"]["tokens"]) == sorted(done.tokens[0] for done in expected)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with skerry.load(source, rules=path, threads=1) as model:
        model.logits(PROMPT[:5])
    assert len(list(folder.iterdir())) == len(before) + 2
    assert all(file.read_bytes() == contents for file, contents in before.items())


@pytest.mark.parametrize(
    ("variant", "part"),
    [("deepseek-v3", "self_attn"), ("qwen3-next", "linear_attn.conv1d"), ("qwen4-exp", "mlp.shared_expert")],
)
def test_other_kinds_of_layer(tiny, rule_file, tmp_path, variant, part):
    source = tiny(variant)
    with skerry.load(
        source.folder, rules=rule_file(f"- {{match: {{}}, dump: '{tmp_path}'}}"), backend="torch", threads=1
    ) as model:
        assert_same_logits(model.logits(PROMPT), source.logits[: len(PROMPT)])
    assert len(dumped(tmp_path)[f"model.layers.0.{part}"]["output"]) == len(PROMPT)


@pytest.mark.parametrize("cause", ["half of the room", "limit of 5 files", "No space left"])
def test_dumps_stop_once_and_the_model_runs_on(tiny, rule_file, tmp_path, monkeypatch, caplog, cause):
    source, folder, room = tiny("granite").folder, tmp_path / "dumps", 22_000  # a step's two files take about 4,000
    whole = safetensors_writer.arrays_file

    def used():
        return sum(file.stat().st_size for file in folder.iterdir())

    def until_the_disk_is_full(tensors):
        yield from whole(tensors)
        if len(list(folder.iterdir())) > 6:
            raise OSError(28, "No space left on device")

    if cause == "half of the room":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room - used()))
    elif cause == "No space left":
        monkeypatch.setattr(safetensors_writer, "arrays_file", until_the_disk_is_full)
    else:
        monkeypatch.setattr(dumps, "MOST_FILES", 5)
    answers = []
    for rules in (None, rule_file(f"- {{match: {{name: '*layernorm', layers: 0}}, dump: '{folder}'}}")):
        with skerry.load(source, rules=rules, threads=1) as model:
            shutil.rmtree(folder, ignore_errors=True)  # as a user may at any time
            answers.append(model.generate(PROMPT[:1], max_tokens=8, temperature=0, ignore_eos=True).tokens)
    assert answers[0] == answers[1]
    assert [len(dumped(folder, step)) for step in range(8)] == [2, 2, 2, 0, 0, 0, 0, 0]
    assert len(caplog.messages) == 1 and "stop at step 3" in caplog.text and cause in caplog.text


def test_a_folder_that_cannot_be_made_is_refused_at_load(tiny, rule_file):
    path = rule_file("")
    with pytest.raises(skerry.SkerryError, match="Cannot make the folder"):
        skerry.load(tiny("granite").folder, rules=rule_file(f"- {{match: {{}}, dump: '{path}'}}"))
