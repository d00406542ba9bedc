import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import skerry
from skerry import SkerryError
from skerry.backends.cpu.executor import CpuExecutor
from tests.api.tiny_chat import END, greedy
from tests.text.support import update_json
from tests.tiny import reference_logits, save_tiny

PROMPTS = [np.random.default_rng(size).integers(0, 256, size).tolist() for size in (1, 9, 64, 300)]
HELLO = [{"role": "user", "content": "Hello"}]


def test_logits_match_transformers_and_are_the_callers_own(tiny, model):
    logits = model.logits(PROMPTS[3])
    model.logits(PROMPTS[2])
    assert logits.dtype == np.float32 and logits.flags.owndata
    np.testing.assert_allclose(logits, reference_logits(tiny.reference, PROMPTS[3]), atol=5e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_tokens_match_transformers(tiny, backend, penalty):
    with skerry.load(tiny.folder, backend=backend) as model:
        batch = model.generate_batch(PROMPTS, max_tokens=12, temperature=0, repetition_penalty=penalty)
    assert [done.tokens for done in batch] == [
        greedy(tiny.reference, p, 12, repetition_penalty=penalty) for p in PROMPTS
    ]


def test_text_and_chat_prompts_are_those_of_transformers(tiny, model):
    text = "Où est le café? 🙂"
    assert model.encode(text) == tiny.tokenizer.encode(text)
    assert model.decode(np.array(model.encode(text))) == text
    assert model.generate(text, max_tokens=8, temperature=0).tokens == greedy(tiny.reference, model.encode(text), 8)
    ids = tiny.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    done = model.chat(HELLO, tools=None, max_tokens=8, temperature=0)
    assert (done.tokens, done.prompt_tokens) == (greedy(tiny.reference, ids, 8), len(ids))


def test_a_seeded_answer_is_the_same_alone_streamed_batched_interleaved_and_on_threads(model):
    options = {"max_tokens": 20, "seed": 5, "top_p": 0.9, "temperature": 1, "ignore_eos": True}
    alone = [model.generate(prompt, **options) for prompt in PROMPTS]
    assert model.generate_batch(PROMPTS[:2] * 40 + PROMPTS, **options) == alone[:2] * 40 + alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **options), PROMPTS)) == alone
    rounds = list(zip(*(model.stream(prompt, **options) for prompt in PROMPTS), strict=True))
    for done, pieces in zip(alone, zip(*rounds, strict=True), strict=True):
        assert [piece.token for piece in pieces] == done.tokens
        assert "".join(piece.text for piece in pieces) == done.text
        assert [piece.finish_reason for piece in pieces] == [None] * 19 + ["length"]


def test_an_end_token_stops_unless_it_is_ignored(model):
    options = {"max_tokens": 500, "temperature": 100}
    runs = (model.generate([1], seed=seed, ignore_eos=True, **options) for seed in range(20))
    seed, whole = next((seed, done) for seed, done in enumerate(runs) if END in done.tokens)
    done = model.generate([1], seed=seed, **options)
    assert (len(whole.tokens), whole.finish_reason) == (500, "length")
    assert (done.tokens, done.finish_reason) == (whole.tokens[: whole.tokens.index(END) + 1], "stop")
    assert "<|end|>" not in done.text


def test_the_end_token_of_any_file_stops_an_answer(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    update_json(folder / "config.json", eos_token_id=40)
    update_json(folder / "generation_config.json", eos_token_id=[41, 42])
    with skerry.load(folder, threads=1) as model:
        answers = [model.generate([1], max_tokens=2, logit_bias={token: 100}) for token in (40, 41, 42, END, 43)]
    assert [(done.text, done.finish_reason) for done in answers] == [("", "stop")] * 4 + [("LL", "length")]


def test_a_stop_string_is_cut_and_a_near_miss_is_kept(model):
    options = {"max_tokens": 60, "seed": 0, "temperature": 100, "ignore_eos": True}
    whole = model.generate([1], **options).text
    stop = whole[20:24]
    done = model.generate([1], stop=["never seen", stop], **options)
    assert (done.text, done.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert model.generate([1], stop=whole[-4:] + "never seen", **options).text == whole


def test_the_context_ends_an_answer_and_refuses_a_longer_prompt(tiny):
    with skerry.load(tiny.folder, context=70) as model:
        done = model.generate(PROMPTS[2], max_tokens=1000, ignore_eos=True)
        assert (len(done.tokens), done.finish_reason) == (6, "length")
        assert model.logits([1] * 70).shape == (70, 258)
        assert model.generate([1] * 70).finish_reason == "length"
        for call in (model.generate, model.logits, model.stream):
            with pytest.raises(SkerryError, match=r"300 tokens.* 70"):
                call(PROMPTS[3])


def test_a_chat_computes_only_the_new_turn_and_answers_as_if_it_had_not(tiny, model):
    options = {"max_tokens": 5, "temperature": 0}
    first = [{"role": "user", "content": "x" * 200}]
    second = [*first, {"role": "assistant", "content": model.chat(first, **options).text}, *HELLO]
    with mock.patch.object(CpuExecutor, "run", autospec=True, side_effect=CpuExecutor.run) as run:
        done = model.chat(second, **options)
    assert run.call_args_list[0].args[1][0].start == 192
    with skerry.load(tiny.folder) as fresh:
        assert done == fresh.chat(second, **options)


def test_abandoned_and_interrupted_calls_leave_nothing_behind(tiny):
    with skerry.load(tiny.folder) as model:
        expected = model.generate([1], max_tokens=3, temperature=0)
        next(model.stream(PROMPTS[3]))
        for call in (model.generate, model.logits, lambda prompt: model.generate_batch([prompt] * 3)):
            with mock.patch.object(CpuExecutor, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
                call(PROMPTS[3])
        with mock.patch.object(CpuExecutor, "run", autospec=True, side_effect=CpuExecutor.run) as run:
            assert model.generate([1], max_tokens=3, temperature=0) == expected
        assert [len(call.args[1]) for call in run.call_args_list] == [1] * 3
    assert model.statistics().held_pages == 0


def test_sampling_defaults_are_the_models_own(tiny, model, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    own = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.2}
    (tmp_path / "generation_config.json").write_text(json.dumps(own | {"do_sample": True}))
    with skerry.load(tmp_path) as configured:
        for given in ({}, {"top_k": 0}):
            expected = model.generate([1], max_tokens=20, seed=1, **own | given)
            assert configured.generate([1], max_tokens=20, seed=1, **given) == expected


def test_a_model_without_a_tokenizer_works_on_ids(tmp_path):
    reference = save_tiny(tmp_path, "granitemoe", vocab_size=258, tie_word_embeddings=False)
    with skerry.load(tmp_path) as model:
        done = model.generate(PROMPTS[1], max_tokens=6, temperature=0)
        assert (done.tokens, done.text) == (greedy(reference, PROMPTS[1], 6), "")
        for call in (lambda: model.generate("Hi"), lambda: model.chat(HELLO), lambda: model.generate([1], stop="a")):
            with pytest.raises(SkerryError, match="no tokenizer"):
                call()


@pytest.mark.parametrize("prompt", ["", [], [1.5], [-1], [258], [2**70], [True], [[1]], ["a"], None, 7, b"hi", {1}])
def test_a_bad_prompt_is_refused(model, prompt):
    for call in (model.generate, model.stream, model.logits, lambda prompt: model.generate_batch([[1], prompt])):
        with pytest.raises(SkerryError):
            call(prompt)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", "0"),
        ("top_p", 1.1),
        ("top_k", 2.5),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("seed", -1),
        ("max_tokens", -1),
        ("stop", ""),
        ("stop", [1]),
        ("temprature", 1),
        ("ignore_eos", "no"),
        ("reuse_prefix", "no"),
        ("tool_choice", "auto"),
    ],
)
def test_a_bad_option_is_refused_by_name(model, name, value):
    with pytest.raises(SkerryError, match=name):
        model.stream([1], **{name: value})


def test_edge_sizes_of_batches_and_answers(model):
    assert model.generate_batch([]) == []
    assert model.generate([1], max_tokens=0) == skerry.Completion("", [], "length", 1)
    with pytest.raises(SkerryError, match="list of prompts"):
        model.generate_batch("one prompt")


def test_a_closed_model_says_so(tiny):
    model = skerry.load(tiny.folder)
    stream = model.stream([1], ignore_eos=True)
    next(stream)
    model.close()
    model.close()
    for call in (lambda: next(stream), lambda: model.stream([1]), lambda: model.logits([1]), lambda: model.encode("a")):
        with pytest.raises(SkerryError, match="closed"):
            call()


def test_an_empty_stop_string_is_refused(model):
    with pytest.raises(skerry.SkerryError, match="not empty"):
        model.generate([1], stop=["end", ""])


def test_the_wrong_call_names_the_right_one(model):
    for prompt, remedy in ((HELLO, "use chat"), (["a", "b"], "generate_batch"), ([[1], [2]], "generate_batch")):
        with pytest.raises(SkerryError, match=remedy):
            model.generate(prompt)
    with pytest.raises(SkerryError, match=r"prompts\[1\]: .*empty"):
        model.generate_batch(["a", ""])
    with pytest.raises(SkerryError, match="earlier messages"):
        model.chat(HELLO * 99)
    with pytest.raises(SkerryError, match="Use tool_choice"):
        model.chat(HELLO, tool_choise="none")
    with pytest.raises(SkerryError, match="list of pairs"):
        model.likelihoods(("A prompt", [1, 2]))


@pytest.mark.filterwarnings("error")
def test_numpy_numbers_are_options_too(model):
    options = {"max_tokens": 4, "seed": 0}
    assert model.generate([1], temperature=np.float32(0.5), **options) == model.generate(
        [1], temperature=0.5, **options
    )


def test_a_template_variable_that_skerry_sets_is_refused(model):
    with pytest.raises(skerry.SkerryError, match="add_generation_prompt itself"):
        model.chat([{"role": "user", "content": "Hi"}], chat_template_kwargs={"add_generation_prompt": False})
