"""The adapter against lm-eval's own Hugging Face model."""

import json
import sys
from functools import partialmethod
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from skerry import SkerryError
from tests.text.tiny_tokenizer import CORPUS, save_tokenizer
from tests.tiny import save_tiny

pytest.importorskip("lm_eval")
pytest.importorskip("accelerate")

from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from skerry.lm_eval import SkerryLM, main

LENGTH = 160
LONG = " ".join(CORPUS)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(scope="module", params=[True, False], ids=["bos", "no bos"])
def pair(request, tmp_path_factory):
    from lm_eval.models.huggingface import HFLM

    folder = tmp_path_factory.mktemp("lm_eval")
    save_tokenizer(folder, add_bos=request.param)
    reference = save_tiny(folder, "granitemoe", vocab_size=320, bos_token_id=0, eos_token_id=1)
    ours = SkerryLM(folder, max_length=LENGTH, threads=1)
    with ours.model:
        theirs = HFLM(reference, tokenizer=AutoTokenizer.from_pretrained(folder), max_length=LENGTH, device="cpu")
        yield SimpleNamespace(ours=ours, theirs=theirs, folder=folder)


def test_loglikelihood(pair):
    prompt = "The capital of"
    likeliest = pair.ours.model.generate(prompt, max_tokens=3, temperature=0).tokens
    asked = requests(
        *((LONG[:150], choice) for choice in (" a", " b", " c", " Paris, and more", " Tokyo")),
        ("A space at the end ", "moves"),
        ("", "No prompt"),
        (LONG, " is too long"),
        ("<s>It has BOS", " already"),
    )
    ours, theirs = (model.loglikelihood(asked) for model in (pair.ours, pair.theirs))
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], rel=2e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    wrong = [*likeliest[:2], likeliest[2] ^ 1]
    scores = pair.ours.model.likelihoods([(prompt, likeliest), (prompt, wrong), (prompt, [])])
    assert [score.greedy for score in scores] == [True, False, True] and scores[2].log_probability == 0


def test_choices_share_steps_and_their_prompt(pair):
    model, prompt = pair.ours.model, list(range(100, 230))
    before = model.statistics()
    model.likelihoods([(prompt, [choice, 7, last]) for choice in range(4) for last in range(4)])
    after = model.statistics()
    assert after.computed_tokens - before.computed_tokens == 128 + 4 * 4
    assert after.steps - before.steps < 4 and after.held_pages == 0


def test_loglikelihood_rolling(pair):
    asked = requests((LONG,), ("Short",))
    assert pair.ours.loglikelihood_rolling(asked) == pytest.approx(pair.theirs.loglikelihood_rolling(asked), rel=1e-3)


def test_generate_until(pair):
    settings = {"until": ["e", "\n"], "max_gen_toks": 8}
    asked = requests(("Hello", settings), (LONG, {"max_gen_toks": 6, "do_sample": False}), ("The capital", settings))
    assert pair.ours.generate_until(asked) == pair.theirs.generate_until(asked)
    sampled = requests(*[("Hello", {"do_sample": True, "temperature": 5, "max_gen_toks": 8})] * 3)
    assert len(set(pair.ours.generate_until(sampled))) == 3
    for settings, message in (({"num_beams": 4, "max_gen_toks": 8}, "num_beams"), ({}, "max_gen_toks")):
        with pytest.raises(SkerryError, match=message):
            pair.ours.generate_until(requests(("Hello", settings)))


def test_chat_templates(pair):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    for arguments in ((chat, True), ([*chat, {"role": "assistant", "content": "It is "}], False)):
        prompt = pair.ours.apply_chat_template(*arguments)
        assert prompt == pair.theirs.apply_chat_template(*arguments)
        assert pair.ours.tok_encode(prompt) == pair.theirs.tok_encode(prompt)


@pytest.mark.parametrize("pair", [True], indirect=True)
def test_the_command_line_runs_a_local_task(pair, tmp_path, monkeypatch):
    rows = [{"question": text[:20], "choices": [text[20:30], "no", "yes"]} for text in CORPUS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports each use of its JSON reader
    without_own_tasks = partialmethod(TaskManager.__init__, include_defaults=False)  # listing them takes seconds
    monkeypatch.setattr(TaskManager, "__init__", without_own_tasks)
    model = ["--model", "skerry", "--model_args", f"pretrained={pair.folder},threads=1", "--apply_chat_template"]
    output = ["--tasks", str(tmp_path / "local.yaml"), "--output_path", str(tmp_path / "out"), "--log_samples"]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *model, *output])
    main()
    (log,) = tmp_path.glob("out/*/samples_local*")
    sample = json.loads(log.read_text("utf-8").split("\n")[0])
    asked = requests(*(tuple(each.values()) for each in sample["arguments"].values()))
    assert asked[0].args[0].endswith("<|im_start|>assistant\n")
    expected = [score for score, _ in pair.theirs.loglikelihood(asked)]
    assert [float(score) for score, _ in sample["filtered_resps"]] == pytest.approx(expected, rel=2e-3)
