"""One model, called in every way from several threads that take turns as often as Python allows."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from unittest import mock

import pytest

import skerry
from skerry import SkerryError
from skerry.text.chat.guidance import _Vocabulary
from tests.api.tiny_chat import END, save_chat_model
from tests.chat.samples import ASK, TEMPLATES
from tests.models.variants.hybrid import HYBRID
from tests.processes import python
from tests.waiting import PATIENCE

THREADS = 6
OPENING = random.Random(0).choices(range(256), k=140)
SAMPLING = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 2}
FORM = {"type": "object", "properties": {"floor": {"enum": [1, 22]}}, "required": ["floor"]}
FORM["additionalProperties"] = False
FORCED = {"max_tokens": 70, "seed": 2, "logit_bias": {END: 20}, "chat_template_kwargs": {"opening": "<think></think>"}}


def call_a_tool(model):
    tools = [{"name": "book", "parameters": FORM}]
    done = model.chat(ASK, tools, tool_choice="required", parallel_tool_calls=False, **FORCED)
    assert done.tool_calls
    return replace(done, tool_calls=[(call.name, call.arguments) for call in done.tool_calls])


def drive_a_batch(model):
    streams = {stream: [] for stream in model.streams(3, OPENING[:70], **SAMPLING)}
    with closing(model.batch()) as batch:
        for stream in streams:
            batch.add(stream)
        while batch:
            for stream, piece in batch.step():
                if isinstance(piece, SkerryError):
                    raise piece
                streams[stream].append(piece)
    return list(streams.values())


def watch(model):
    for _ in range(20):
        now = model.statistics()
        assert min(now.free_pages, now.held_pages, now.cached_pages, now.running, now.waiting) >= 0
        assert len(model.fired_experts()) > 0


CALLS = [
    lambda model: model.generate([*OPENING, 1], **SAMPLING),
    lambda model: model.generate([40] * 60, max_tokens=20, temperature=0, logit_bias={40: 100}),
    lambda model: list(model.stream("Où? <|end|>", repetition_penalty=1.2, stop="never", **SAMPLING)),
    lambda model: model.generate_batch([OPENING[:65], [2], [3, 4]], **SAMPLING),
    lambda model: model.chat([{"role": "user", "content": "Hi <|end|>"}], **SAMPLING),
    lambda model: model.chat(ASK, response_format={"type": "json_schema", "json_schema": {"schema": FORM}}, **FORCED),
    call_a_tool,
    lambda model: model.logits(OPENING[:40]).tobytes(),
    lambda model: model.likelihoods([(OPENING, [token, 7]) for token in range(3)]),
    drive_a_batch,
    lambda model: (model.decode(model.encode("Café " * 50)), model.count_chat_tokens(ASK)),
    watch,
]


@pytest.fixture(autouse=True)
def frequent_turns():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.fixture(scope="module", params=["attention", "recurrent"])
def load(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    (folder / "tools.jinja").write_text(TEMPLATES["Hermes"], "utf-8")
    if request.param == "recurrent":
        save_chat_model(folder, architecture="qwen3_next", **HYBRID)
    source = folder if request.param == "recurrent" else tiny.folder
    return partial(skerry.load, source, chat_template=folder / "tools.jinja", threads=1)


@pytest.fixture(scope="module")
def alone(load):
    with load() as model:
        return [call(model) for call in CALLS]


def call_all_at_random(model, alone, litter, seed, after_each=lambda: None):
    """It also leaves streams half read, for whichever thread comes next to close, drop or collect."""
    rng = random.Random(seed)
    for index in rng.sample(range(len(CALLS)), len(CALLS)):
        assert CALLS[index](model) == alone[index]
        stream = model.stream(OPENING[: rng.choice([3, 66])], ignore_eos=True)
        next(stream)
        litter.put([stream])
        del stream
        holder, fate = litter.get(), rng.random()
        if fate < 0.3:
            holder[0].close()
        elif fate < 0.6:
            holder.append(holder)
        del holder
        gc.collect(1)
        after_each()


def test_every_call_gives_what_it_gives_alone(load, alone):
    litter = SimpleQueue()
    with load() as model, ThreadPoolExecutor(THREADS) as pool:
        litter.put([model.stream([1])])  # so that each thread gets a stream other than its own
        list(pool.map(partial(call_all_at_random, model, alone, litter), range(THREADS)))
        litter.get()
        gc.collect()
        done = model.statistics()
    assert (done.held_pages, done.running, done.waiting) == (0, 0, 0)
    assert done.accepted_tokens > 0 and done.cached_tokens > 0


@pytest.mark.parametrize("seed", range(3))
def test_closing_while_others_run_gives_each_its_answer_or_an_error(load, alone, seed):
    model, litter, answered = load(), SimpleQueue(), threading.Semaphore(0)
    litter.put([model.stream([1])])
    with ThreadPoolExecutor(THREADS + 2) as pool:
        seeds = range(10 * seed, 10 * seed + THREADS)
        callers = [pool.submit(call_all_at_random, model, alone, litter, each, answered.release) for each in seeds]
        assert all(answered.acquire(timeout=PATIENCE) for _ in range(1 + 3 * seed))
        list(pool.map(skerry.Model.close, [model, model]))
        errors = [error for caller in callers if (error := caller.exception())]
    assert errors and all(isinstance(error, SkerryError) and "is closed" in str(error) for error in errors), errors


def test_ctrl_c_within_a_grammar_is_no_fault_of_the_schema(load):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "a text that leaves no choice"}}}
    with load() as model:
        others = model.stream_chat(ASK, response_format=form, **FORCED)
        others.start()
        with (
            mock.patch.object(_Vocabulary, "__call__", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            model.generate([1], **SAMPLING)
        with pytest.raises(SkerryError, match="An interrupt"):
            others.complete()


def test_two_threads_of_a_new_process_load_a_model_each(tiny, model):
    script = """
import sys, skerry
from concurrent.futures import ThreadPoolExecutor

def answer(kv):
    with skerry.load(sys.argv[1], kv=kv, threads=2) as model:
        return model.generate("Hi", max_tokens=9, temperature=0).tokens

sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(2) as pool:
    print(list(pool.map(answer, ["f16", "q8"])))
"""
    done = python("-c", script, tiny.folder, timeout=PATIENCE)
    with skerry.load(tiny.folder, kv="q8") as other:
        expected = [each.generate("Hi", max_tokens=9, temperature=0).tokens for each in (model, other)]
    assert (done.stdout, done.stderr) == (f"{expected}\n", "")
