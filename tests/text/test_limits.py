"""Templates and tokenizers are untrusted. Each case here would hang or exhaust a process that had no limits."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from tokenizers import pre_tokenizers

from skerry.errors import SkerryError
from skerry.text import ChatTemplate, gguf_keys, load_text, merges
from skerry.text.chat.history import render_history
from skerry.text.sandbox import budget
from skerry.text.template import TemplateFailure, ToolsIgnored
from skerry.text.tokenizer import _Watch
from tests.chat.samples import ASK, PROPERTIES, exchange
from tests.processes import FEW_THREADS, python
from tests.text.support import folder_checkpoint, folder_text, real_templates, write_model
from tests.text.tiny_tokenizer import save_tokenizer

BIG = "{% set s = 'a' * 10**7 %}{% set t = s[1:] + 'a' %}"
COLLIDING = "range(0, 99999 * (2**61 - 1), 2**61 - 1)"
SLOW = "seconds|too long"
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


def growing(start, step, turns=99):
    return f"{{% set v = namespace(s={start}) %}}{{% for n in range({turns}) %}}{{% set v.s = {step} %}}{{% endfor %}}"


TEMPLATES = {
    "{% if %}": "not valid Jinja",
    "{{ messages.__class__.__name__ }}": "unsafe",
    "{{ '{0.__class__.__name__}'.format(messages) }}": "unsafe",
    "{{ (messages | attr('__class__')).__name__ }}": "unsafe",
    "{{ messages.append(1) }}": "unsafe",
    "{{ dict.update(messages[0], role=1) }}": "no attribute",
    "{% set v = namespace() %}{% set v.__html__ = 1 %}": "cannot have",
    "{% include 'other' %}": "include",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}": "recursion",
    # Compiling.
    "x" * 200_000: "longer than",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "not valid Jinja",
    "{{ 1" + " + 1" * 20_000 + " }}": "not valid Jinja",
    "{% for a in b %}" * 50 + "{% endfor %}" * 50: "nested",
    "".join(f"{{% if a{at} %}}{{% endif %}}" for at in range(600)): "variables",
    "{% if false %}{{ 'a' * 10**12 }}{{ 'a' | center(999999999999) }}{% endif %}{{ raise_exception('Lazy') }}": "Lazy",
    # Time.
    "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}": SLOW,
    "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}": SLOW,
    BIG + "{{ " + ", ".join(["s == t"] * 2000) + " }}": SLOW,
    "{{ range(99999) | select('in', [-1] * 500000) | list }}": SLOW,
    f"{{{{ {COLLIDING} | unique | list }}}}": SLOW,
    f"{{{{ dict.fromkeys({COLLIDING}) }}}}": SLOW,
    BIG + "{{ s.strip('b' * 10**7 + 'a') }}": "characters",
    BIG + "{{ s.rfind('ab' + 'a' * 10**6) }}": "characters",
    BIG + "{{ s | wordwrap(1) }}": "wordwrap",
    "{{ ([[1]] * 400000) | sum(start=[]) }}": "sum",
    "{{ 5 | round(-10**7) }}": "round",
    # One large value.
    "{{ 9 ** 99999 }}": "bits",
    growing(3, "v.s * v.s"): "bits",
    "{{ ('f' * 10**6) | int(base=16) }}": "bits",
    "{{ 'ab' * 10**9 }}": "characters",
    "{{ [1] * 10**9 }}": "characters",
    "{{ 'a' | center(10**10) }}": "characters",
    "{{ 'a'.ljust(10**10) }}": "characters",
    "{{ ('\\t' * 999).expandtabs(10**8) }}": "characters",
    "{{ [1] | batch(10**10, 0) | list }}": "characters",
    "{{ ('a\\r' * 9999) | indent(10**6) }}": "characters",
    "{{ [[1]] | tojson(indent=10**10) }}": "characters",
    "{{ ([[[[[1] * 99999]]]]) | tojson(indent=4000) }}": "characters",
    "{{ '{:9999999999}'.format(1) }}": "wider",
    "{{ '{:{}{}}'.format(1, '99999', '99999') }}": "wider",
    "{{ '%9999999999d' % 1 }}": "wider",
    "{{ '%(a)9999999999d' % {'a': 1} }}": "wider",
    "{{ ['%9999999999d'] | format(1) }}": "wider",
    "{{ '%9999999999d' is odd }}": "cannot render",
    "{% set s = 'a' * 99999 %}{{ s.replace('a', s) }}": "characters",
    "{% set s = 'a' * 99999 %}{{ s | replace(old='a', new=s) }}": "characters",
    "{% set s = 'a' * 99999 %}{{ s | join(s) }}": "characters",
    "{% set s = 'a' * 99999 %}{{ s.join(s) }}": "characters",
    "{{ ('東 ' * 8000000).split() }}": "characters",
    "{{ ('東' * 10**7) | list }}": "characters",
    "{{ cycler(*('東' * 10**7)) }}": "MiB",
    "{{ [['A' * 10**6]] | sort(attribute='0,' * 9999 + '0') }}": "characters",
    BIG + "{{ range(999) | map(attribute='x', default=s) | list }}": "characters",
    BIG + "{% set u %}{% for n in range(999) %}{{ s }}{% endfor %}{% endset %}": "characters",
    "{% set m = ('a' * 10**7) | safe %}{{ [m.upper] * 999 }}": "cannot be stored",
    "{% set q = [] %}{% set many = [q] * 99999 %}{{ q.append('a') }}": "cannot change",
    **{
        growing("'a' * 9999", step): "characters"
        for step in ("v.s + v.s", "v.s ~ v.s", "[v.s, v.s]", "dict(a=v.s, b=v.s)", "[v.s, v.s] | string")
    },
    growing("['a' * 10**6]", "v.s + v.s"): "characters",
    growing("()", "(v.s,)", 99999) + "{{ {v.s: 1} }}": "nested",
    # Many values, each of which is within the limit.
    BIG + "".join(f"{{% set a{at} = s[{at}:] %}}" for at in range(200)): "MiB",
    BIG + "{% macro m(a) %}{{ m((a ~ ',').split(',')[0]) }}{% endmacro %}{{ m(s) }}": "MiB",
    BIG + "{% macro m() %}{% for n in range(999) %}{{ [s] }}{% endfor %}{% endmacro %}{{ m() }}": "MiB",
    BIG + growing(0, "namespace(a=v.s, b=s.upper())", 999): "MiB",
}


def replacing(pattern, content):
    return {"type": "Replace", "pattern": pattern, "content": content}


def splitting(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def framing(single, ids=(0,)):
    special = {"x": {"id": "x", "ids": list(ids), "tokens": ["<s>"] * len(ids)}}
    return {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}


TEXT, TOKEN = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "x", "type_id": 0}}
TENFOLD = replacing({"String": "a"}, "a" * 10)
BYTES = json.loads(pre_tokenizers.ByteLevel().__getstate__())
ADDED = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False) | {"normalized": True, "id": 2**32 - 2}
PADDING = {"strategy": {"Fixed": 2**40}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
PIECES = {"type": "WordPiece", "unk_token": "a", "continuing_subword_prefix": "", "vocab": {"a": 0}}
SLOW_PATTERNS = ("(a|a){1,20}b", "a*a*b", "a*[|a]a*b", "a*[]|a]a*b", "a*(?!b|c)a*b", "(?=a*b)a*")

# Changes to a tokenizer.json. None stands for one that is harmless.
TOKENIZERS = [
    ({"padding": PADDING, "truncation": {"max_length": 0, "stride": 9, "strategy": "OnlyFirst"}}, None),
    ({"added_tokens": [ADDED | {"content": "<far>"}, ADDED | {"content": ""}]}, None),
    ({"normalizer": replacing({"Regex": " {2,}"}, " "), "pre_tokenizer": splitting("(?:a|é)+")}, None),
    (
        {"normalizer": replacing({"Regex": r"(?<!\n)^"}, "▁"), "decoder": replacing({"Regex": r"(?<!\n)^ "}, "")},
        None,
    ),  # LLM-jp
    ({"normalizer": replacing({"Regex": r"\A +| +\z"}, "")}, None),
    *(({"normalizer": replacing({"Regex": slow}, "")}, "several repeats") for slow in SLOW_PATTERNS),
    ({"added_tokens": [ADDED | {"content": "a" * 10**5}]}, "a token of more"),
    ({"model": {"type": "BPE", "vocab": {"a": 2**32 - 2}, "merges": []}}, "unused"),
    ({"model": PIECES | {"max_input_chars_per_word": 10**9}}, "max_input"),
    ({"normalizer": {"type": "Sequence", "normalizers": [TENFOLD] * 12}}, "times as long"),
    ({"decoder": {"type": "Sequence", "decoders": [TENFOLD] * 12}}, "times as long"),
    ({"decoder": {"type": "Sequence", "decoders": [TENFOLD | {"type": "Fuse?"}] * 12}}, "not a valid"),
    ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTES] * 30}}, "times as long"),
    ({"pre_tokenizer": splitting(r"\p{L}" * 10**5)}, "stages take"),
    ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "8P///wAAAAA="}}, "cut short"),
    ({"post_processor": framing([TEXT, *[TOKEN] * 999], [0] * 999)}, "round a text"),
    ({"post_processor": framing([TEXT] * 999)}, "repeats a text"),
    ({"post_processor": {"type": "Sequence", "processors": [framing([TEXT, TOKEN])] * 30}}, "several templates"),
    # The library panics at these.
    ({"pre_tokenizer": {"type": "FixedLength", "length": 0}}, "cannot encode"),
    ({"decoder": {"type": "Strip", "content": "a", "start": 5, "stop": 5}}, "cannot decode"),
    # Last, because its thread runs on.
    ({"pre_tokenizer": splitting("(?:a|a){1,20}(?=b)")}, SLOW),
]


def check_under_a_cap(tmp_path, action, expected):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on address space")
    cases = [(action, case, 0.1 if message == SLOW else 30) for case, message in expected.items()]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    done = python("-m", "tests.text.capped", tmp_path / "cases.json", env=FEW_THREADS, check=False)
    refusals = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0, (list(expected)[len(refusals)][:200], done.stderr[-2000:])
    wrong = {
        case[:200]: refusal
        for (case, message), refusal in zip(expected.items(), refusals, strict=True)
        if not (any(part in str(refusal) for part in message.split("|")) if message else refusal is None)
    }
    assert not wrong, wrong


def test_a_template_is_confined(tmp_path):
    check_under_a_cap(tmp_path, "render", TEMPLATES)


def test_a_sound_pattern_does_not_time_out_while_the_process_gets_no_processor(monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    assert _Watch().run(lambda: time.sleep(0.1) or [7], seconds=0.01) == [7]


def test_a_tokenizer_is_confined(tmp_path):
    sound, expected = json.loads(save_tokenizer(tmp_path).to_str()), {}
    for at, (changes, message) in enumerate(TOKENIZERS):
        (folder := tmp_path / str(at)).mkdir()
        (folder / "tokenizer.json").write_text(json.dumps(sound | changes))
        expected[str(folder)] = message
    check_under_a_cap(tmp_path, "tokenize", expected)


@pytest.mark.parametrize("key", [gguf_keys.PIPELINE, gguf_keys.WHOLE_JSON])
def test_a_tokenizer_inside_a_gguf_file_has_the_same_limits(tmp_path, key):
    whole = save_tokenizer(tmp_path).to_str()
    written = write_model(tmp_path / "model.gguf", folder_checkpoint(tmp_path))
    metadata = dict(written.metadata) | {gguf_keys.WHOLE_JSON: whole}
    description = json.loads(metadata[key]) | {"normalizer": replacing({"String": "a"}, "a" * 999)}
    del metadata[gguf_keys.PIPELINE]
    with pytest.raises(SkerryError, match="times as long"):
        load_text(replace(written, metadata=metadata | {key: json.dumps(description)}))


def test_merges_that_are_worked_out_are_limited(monkeypatch):
    pieces = ["a" * size for size in range(1, 30)]
    assert len(merges.every_split(pieces, pieces)) == 28 * 29 // 2
    monkeypatch.setattr(merges, "MAX_CHARACTERS", 1000)
    with pytest.raises(ValueError, match="merges would take"):
        merges.every_split(pieces, pieces)


@pytest.mark.posix
@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_pipe_in_a_files_place_is_not_waited_for(tmp_path, name):
    os.mkfifo(tmp_path / name)
    with pytest.raises(SkerryError, match="not a regular file"):
        folder_text(tmp_path)


def test_the_limits_hold_on_any_thread_and_each_rendering_has_its_own(monkeypatch):
    monkeypatch.setattr(budget, "LEAST_SECONDS", 0.1)
    source = "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}{{ n }}"
    template = ChatTemplate({"default": source}, {})
    with ThreadPoolExecutor(2) as pool:
        slow, *quick = [pool.submit(template.render, ASK, None, {"n": n}) for n in (99999, 1, 2, 3)]
    assert "seconds" in str(slow.exception()) and [each.result() for each in quick] == ["1", "2", "3"]


def test_memory_that_a_template_has_let_go_does_not_count():
    source = growing("'a' * 10**6", "v.s + 'b'", 300) + "{{ v.s | length }}"
    assert ChatTemplate({"default": source}, {}).render(ASK) == "1000300"


def test_real_templates_take_a_long_conversation_with_many_tools(llama_cpp):
    parameters = {"type": "object", "properties": PROPERTIES, "required": [], "additionalProperties": False}
    functions = [{"name": f"t{at}", "description": "Does it. " * 50, "parameters": parameters} for at in range(128)]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = []
    for at in range(25):
        turn, result = exchange([("t1", {"code": "a b\n" * 2000})])
        messages += [{"role": "user", "content": f"Go {at}"}, turn, result | {"content": "line é\n" * 15000}]
        messages.append({"role": "assistant", "content": "Done. " * 5000})
    long = 0
    for source in real_templates(llama_cpp).values():
        with suppress(TemplateFailure, ToolsIgnored):  # some take no tools. A limit is neither of these
            long += len(render_history(ChatTemplate({"default": source}, NAMED), messages, tools)) > 3 * 10**6
    assert long > 55
