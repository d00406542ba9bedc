import json

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from skerry.errors import SkerryError
from skerry.text import gguf_metadata
from skerry.text.description import build_pipeline
from tests.text.support import (
    encode_chat,
    folder_checkpoint,
    folder_text,
    random_texts,
    save_sentencepiece,
    update_json,
)
from tests.text.tiny_tokenizer import END, SPECIAL_TOKENS, save_tokenizer


@pytest.mark.parametrize("add_bos", [True, False])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_encodes_as_transformers_does_and_decodes_back(tmp_path, kind, add_bos):
    save_tokenizer(tmp_path) if kind == "bytes" else save_sentencepiece(tmp_path)
    if not add_bos:
        update_json(tmp_path / "tokenizer.json", post_processor=None)
    tokenizer, reference = folder_text(tmp_path).tokenizer, PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for text in random_texts(300, extra=SPECIAL_TOKENS):
        assert tokenizer.encode(text) == reference.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_tokens_declared_only_in_the_config_get_the_ids_of_transformers(tmp_path):
    size = save_tokenizer(tmp_path).get_vocab_size()
    listed = {str(size): {"content": "<think>", "special": False, "rstrip": True}}
    update_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed, pad_token="<pad>")
    update_json(tmp_path / "tokenizer_config.json", additional_special_tokens=["<tool>"])
    text = "a<think>  b<tool> <pad>"
    assert folder_text(tmp_path).tokenizer.encode(text) == PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(
        text
    )


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    saved = save_tokenizer(tmp_path)
    texts = ["a", "hello there " * 20]
    expected = [saved.encode(text).ids for text in texts]
    saved.enable_truncation(8)
    saved.enable_padding(length=8)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert list(map(folder_text(tmp_path).tokenizer.encode, texts)) == expected


def test_any_ids_decode_as_the_library_decodes_them(tmp_path):
    saved = save_tokenizer(tmp_path, add_bos=False)
    saved.add_tokens([AddedToken("two words")])
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = folder_text(tmp_path).tokenizer
    for ids in np.random.default_rng(0).integers(saved.get_vocab_size() + 20, size=(200, 12)):
        assert tokenizer.decode(ids) == saved.decode(ids.tolist(), skip_special_tokens=False)
    assert tokenizer.decode([10**6, 2**70, -1]) == ""


def test_a_word_level_tokenizer_works(tmp_path):
    saved = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2}, unk_token="?"))
    saved.pre_tokenizer = pre_tokenizers.Whitespace()
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = folder_text(tmp_path).tokenizer
    assert tokenizer.encode("two one") == [2, 1]
    assert tokenizer.decode([2, 1]) == "two one"


def test_files_with_a_byte_order_mark_and_crlf_load(tmp_path):
    saved = save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("a\nb")
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert encode_chat(folder_text(tmp_path), [{"role": "user", "content": ""}]) == saved.encode("a\nb").ids[1:]


@pytest.mark.parametrize(("text", "message"), [("a\udc80", "surrogate.*U\\+DC80"), (b"a", "not bytes")])
def test_what_is_not_text_is_refused(tmp_path, text, message):
    save_tokenizer(tmp_path)
    with pytest.raises(SkerryError, match=message):
        folder_text(tmp_path).tokenizer.encode(text)


@pytest.mark.parametrize("content", ["{", "{}", ""])
def test_a_damaged_tokenizer_is_named(tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(SkerryError, match=r"tokenizer\.json is (not a valid|damaged|truncated)"):
        folder_text(tmp_path)


def test_a_tokenizer_of_millions_of_empty_lists_is_refused_before_it_is_parsed(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": [' + "[]," * 2**22 + "[]]}")
    with pytest.raises(SkerryError, match="passes the limit"):
        folder_text(tmp_path)


def test_without_a_tokenizer_the_end_tokens_are_still_known(tmp_path):
    text = folder_text(tmp_path, eos_token_id=7)
    assert (text.tokenizer, text.template, text.end_tokens) == (None, None, {7})
    with pytest.raises(SkerryError, match="ids only"):
        text.require_tokenizer()


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json"])
def test_a_bare_vocabulary_says_what_is_needed(tmp_path, name):
    (tmp_path / name).touch()
    for use in (folder_text(tmp_path).require_tokenizer, lambda: gguf_metadata(folder_checkpoint(tmp_path), 8)):
        with pytest.raises(SkerryError, match=f"{name} but no tokenizer.json"):
            use()


def test_end_tokens_are_gathered_from_every_file(tmp_path):
    saved = save_tokenizer(tmp_path)
    update_json(tmp_path / "generation_config.json", eos_token_id=[11, 12])
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    conventional = {saved.token_to_id("</s>"), saved.token_to_id(END)}
    assert folder_text(tmp_path, eos_token_id=10).end_tokens == {10, 11, 12, saved.get_vocab_size(), *conventional}


def test_the_end_of_a_harmony_message_does_not_end_the_turn(tmp_path):
    save_tokenizer(tmp_path)
    update_json(tmp_path / "tokenizer_config.json", additional_special_tokens=["<|end|>", "<|call|>", "<|return|>"])
    text = folder_text(tmp_path)
    assert text.tokenizer.control_tokens["<|call|>"] in text.end_tokens
    assert text.tokenizer.control_tokens["<|end|>"] not in text.end_tokens


def test_a_model_that_asks_not_to_sample_is_greedy(tmp_path):
    update_json(tmp_path / "generation_config.json", do_sample=False, temperature=0.7, top_k=None)
    assert folder_text(tmp_path).sampling_defaults == {"temperature": 0}


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("content", "advice"), [("version https://git-lfs", "git lfs pull"), ("<html>", "direct link")]
)
def test_a_failed_download_is_named(tmp_path, name, content, advice):
    (tmp_path / name).write_text(content)
    with pytest.raises(SkerryError, match=f"{name} .*{advice}"):
        folder_text(tmp_path)


@pytest.mark.parametrize("stand_in", [object, type("Changed", (), {"from_str": lambda: None})])
def test_an_incompatible_library_is_not_blamed_on_the_model(tmp_path, monkeypatch, stand_in):
    save_tokenizer(tmp_path)
    monkeypatch.setattr("tokenizers.Tokenizer", stand_in)
    with pytest.raises(SkerryError, match="installed tokenizers"):
        folder_text(tmp_path)


@pytest.mark.parametrize("as_strings", [False, True])
@pytest.mark.parametrize("save", [save_tokenizer, save_sentencepiece])
def test_a_pipeline_is_built_as_the_library_reads_it(tmp_path, save, as_strings):
    save(tmp_path)
    description = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    model = description["model"]
    model["ignore_merges"] = as_strings
    if as_strings:
        model["merges"] = ["#version: 0.2", *map(" ".join, model["merges"])]
    flags = {"single_word": True, "lstrip": True, "rstrip": False, "normalized": True, "special": False}
    description["added_tokens"] += [{"id": 9999, "content": "<new>", **flags}, {"id": 0, "content": "a", **flags}]
    assert build_pipeline(description).to_str() == tokenizers.Tokenizer.from_str(json.dumps(description)).to_str()
