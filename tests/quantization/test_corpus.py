import json
import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
from transformers import AutoTokenizer

from skerry import SkerryError
from skerry.checkpoints.checkpoint import Checkpoint
from skerry.quantization.corpus import calibration_tokens, default_files, sequences
from skerry.text import ChatTemplate, Text, load_text
from tests.text.tiny_tokenizer import CORPUS, save_tokenizer

VOCABULARY = 320
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
RECORDS = [{"text": line} for line in CORPUS] + [{"messages": CHAT, "tools": TOOLS}]


def text_in(folder, **settings):
    save_tokenizer(folder, **settings)
    return load_text(Checkpoint("huggingface", folder, {}, {}))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return text_in(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(text, tmp_path):
    def read(content, name="données 1.jsonl", text=text, tokens=10**6, **saving):
        content = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(content, **{"encoding": "utf-8"} | saving)
        return calibration_tokens(text, VOCABULARY, 4096, tmp_path / name, tokens, 0)

    return read


def test_the_default_text_is_large_and_does_not_repeat_itself():
    content = "".join(file.read_text("utf-8") for file in default_files())
    assert len(content.encode()) > 280 << 10
    passages = Counter(part for part in re.split(r'\\n|\n|\. |"', content) if len(part) > 60)
    assert passages.most_common(1)[0][1] == 1


def test_sequences_are_seeded_bounded_and_start_with_one_bos(text):
    first, again, other = (calibration_tokens(text, VOCABULARY, 4096, None, 20_000, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert (sum(map(len, first)), max(map(len, first))) == (20_000, 512)
    assert all(ids[0] == 0 and 0 not in ids[1:] for ids in first)
    small = calibration_tokens(text, 300, 40, None, 2000, 0)
    assert max(map(len, small)) == 40 and max(map(max, small)) < 300


def test_first_tokens_vary_without_bos(tmp_path, read):
    bare = text_in(tmp_path, add_bos=False)
    chats = [{"messages": [{"role": "user", "content": CORPUS[at % 5][at % 31 :]}]} for at in range(600)]
    assert len({ids[0] for ids in read(chats, text=bare)}) > 15


def test_both_ends_mix_the_kinds(text, tmp_path, monkeypatch):
    for letter, count in (("x", 60_000), ("z", 20_000)):
        (tmp_path / letter).write_text(letter * count)
    monkeypatch.setattr(sequences, "default_files", lambda: [tmp_path / "x", tmp_path / "z"])
    for tokens in (16 * 512, 10**6):
        kinds = ["z" in text.tokenizer.decode(ids) for ids in calibration_tokens(text, 320, 512, None, tokens, 0)]
        assert sum(kinds[:8]) == sum(kinds[-8:]) == 2


def test_a_chat_has_the_ids_that_transformers_gives(read, tmp_path):
    save_tokenizer(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT, TOOLS)["input_ids"]
    assert read(RECORDS[-1:]) == read([{"messages": CHAT, "tools": json.dumps(TOOLS)}]) == [expected]


@pytest.mark.parametrize("source", [None, "{{ raise_exception('no') }}", "{{ messages[0].content }}"])
def test_a_chat_that_no_template_can_show_is_plain_text(text, read, source):
    (ids,) = read(RECORDS[-1:], text=replace(text, template=source and ChatTemplate({"default": source}, {})))
    assert text.tokenizer.decode(ids) == '{"name": "look", "parameters": {}}\n\nUser: Hi\n\nAssistant: Hello\n\n'


def test_the_day_does_not_change_the_ids(text, read):
    dated = replace(text, template=ChatTemplate({"default": "{{ strftime_now('%d %b %Y') }}"}, {}))
    assert text.tokenizer.decode(*read([{"messages": CHAT}], text=dated)) == "17 Jun 2025"


def test_special_spellings_stay_text(text, read):
    for content, name in (
        ("a </s> b", "t"),
        ([{"text": "a </s> b"}], "t"),
        ([{"messages": [CHAT[0] | {"content": "a </s> b"}]}], "t"),
    ):
        (ids,) = read(content, name)
        assert 1 not in ids and "a </s> b" in text.tokenizer.decode(ids)


def test_a_file_gives_the_same_however_it_was_saved(text, read):
    windows = {"encoding": "utf-8-sig", "newline": "\r\n"}
    spaced = "\n" + "\n \n".join(json.dumps({"id": 1} | record, ensure_ascii=False) for record in RECORDS) + "\n\n"
    assert read(RECORDS) == read(spaced, "A.JSONL", **windows) == read(spaced, "no ending")
    plain = '{"looks": "like JSON"}\n' + "\n".join(CORPUS)
    assert read(plain, "a.txt") == read(f"\n{plain}\n", "a.txt", **windows)
    assert text.tokenizer.decode(*read(plain, "a.txt")).rstrip() == plain


@pytest.mark.parametrize("name", ["big.txt", "big.jsonl"])
def test_a_huge_file_is_sampled_throughout_and_not_tokenized(text, read, monkeypatch, name):
    monkeypatch.setattr(sequences, "_SAMPLE", 1)
    lines = [f"part{number // 2000} " + "and so on " * 20 for number in range(4000)]
    content = "\n".join(lines) if name == "big.txt" else [{"text": line} for line in lines]
    with mock.patch.object(text.tokenizer, "encode_shielded", wraps=text.tokenizer.encode_shielded) as encode:
        sample = read(content, name, tokens=20_000)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 100_000
    assert set(re.findall(r"part(\d)", "".join(map(text.tokenizer.decode, sample)))) == set("01")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "Not valid JSON.*column 14"),
        ('{"prompt": "a"}', 'neither "text" nor "messages"; it has "prompt"'),
        ('{"text": 7}', "must be a string"),
        ('[{"text": "a"}]', "not a JSON object"),
        ('{"messages": [{"content": "a"}]}', r"messages\[0\].*role"),
        ('{"messages": [{"role": "user", "content": "a"}], "tools": 3}', "Tools must be"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": "café"}', "not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_fault_names_its_file_line_and_cause(read, line, cause):
    with pytest.raises(SkerryError, match=f"données 1.jsonl, line 3: .*{cause}"):
        read(f'{{"text": "fine"}}\n\n{line}\n', encoding="latin-1")


def test_files_with_nothing_to_read_are_refused(text, read, tmp_path):
    for content, cause in ((" \n", "is empty"), ([{"text": ""}], "no tokens")):
        with pytest.raises(SkerryError, match=cause):
            read(content)
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(SkerryError, match="Cannot read"):
            calibration_tokens(text, VOCABULARY, 512, path, 100, 0)


def test_a_model_without_a_tokenizer_gets_seeded_ids_and_cannot_take_a_file(read):
    bare = Text(None, None, frozenset(), {})
    first, again, other = (calibration_tokens(bare, 50, 100, None, 250, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert [len(ids) for ids in first] == [100, 100, 50] and max(map(max, first)) < 50
    with pytest.raises(SkerryError, match="no tokenizer"):
        read(RECORDS, text=bare)
