"""`memory` bounds the whole process, and a model that exceeds what is free gets a pool by itself."""

import json
import re
import sys
from contextlib import closing

import numpy as np
import pytest

import skerry
from skerry.api.inspection import inspect
from skerry.api.placing import devices
from skerry.backends.cpu.executor import CpuExecutor
from skerry.backends.cpu.footprint import step_bytes_per_token
from tests.layouts.make_fixtures import FIXTURES
from tests.models.running import LIMITS, TOKENS, load
from tests.processes import python
from tests.tiny import save_tiny

OPTIONS = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
CHILD = """
import json, sys, skerry
path, memory, prompts, options = json.load(sys.stdin)
with skerry.load(path, memory=memory, threads=1) as model:
    tokens = [answer.tokens for answer in model.generate_batch(prompts, **options)]
    print(json.dumps([tokens, open("/proc/self/status").read()]))
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """With 200 MiB of experts."""
    folder = tmp_path_factory.mktemp("large")
    save_tiny(folder, "granitemoe", num_local_experts=192)
    yield folder
    (folder / "model.safetensors").unlink()


def refusal(path, **options):
    with pytest.raises(skerry.SkerryError) as refused:
        skerry.load(path, **options)
    return str(refused.value)


def suggested(option, message):
    return re.search(rf"{option} (\w+)", message)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_setting_that_a_refusal_names_works_and_bounds_the_process(large):
    message = refusal(large, memory="100MiB", threads=1)
    assert re.search(r"MiB for its weights even with its experts read from the file .* 100.0 MiB of memory", message)
    memory, prompts = suggested("--memory", message), [TOKENS, TOKENS[:3], TOKENS[::-1]]
    given = json.dumps([str(large), memory, prompts, OPTIONS])
    tokens, status = json.loads(python("-c", CHILD, input=given).stdout)
    assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024 < int(memory.removesuffix("MiB")) < 260
    with skerry.load(large, threads=1) as whole:
        assert tokens == [answer.tokens for answer in whole.generate_batch(prompts, **OPTIONS)]


def test_a_context_that_does_not_fit_is_refused_with_two_settings_that_do(large):
    memory = inspect(large, memory="100MiB", context=200).full_context_memory_bytes
    message = refusal(large, memory=memory, context=512)
    assert re.search(r"512 tokens needs .* only 192 tokens", message)
    with skerry.load(large, memory=memory, context=int(suggested("--context", message))) as shorter:
        assert shorter.context == 192
    with skerry.load(large, memory=suggested("--memory", message), context=512) as longer:
        assert longer.context == 512


def test_a_pool_is_chosen_only_when_free_memory_is_short(large, monkeypatch, capsys):
    pools, start = [], CpuExecutor.__init__

    def note(*arguments, **options):
        pools.append(options["pool_bytes"])
        start(*arguments, **options)

    monkeypatch.setattr(CpuExecutor, "__init__", note)
    logits = []
    for free in (1 << 30, 300 << 20):
        monkeypatch.setattr(devices, "free_memory", lambda free=free: free)
        with skerry.load(large, threads=1) as model:
            assert model.context == 512
            logits.append(model.logits(TOKENS[:20]))
        assert ("285.0 MiB of RAM that is free" in capsys.readouterr().err) == (free < 1 << 30)
    assert pools[0] is None
    assert 30 << 20 < pools[1] < 100 << 20
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    "name",
    ["granite", "deepseek-v3", "gpt-oss", "kimi-linear", "qwen4-moe-two-tables", "gptq_moe_ordered", "fp8_fused"],
)
def test_the_plan_covers_a_steps_buffers(tiny, name):
    decoder = load(FIXTURES / name if (FIXTURES / name).exists() else tiny(name).folder).decoder
    with closing(CpuExecutor(decoder, LIMITS, threads=1, pool_bytes=0)) as executor:
        taken = executor._program.buffer_bytes
    assert taken <= LIMITS.step_tokens * step_bytes_per_token(decoder) < 3 * taken
