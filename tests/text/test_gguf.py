import dataclasses
import json
from unicodedata import category

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from skerry.checkpoints import open_checkpoint
from skerry.errors import SkerryError
from skerry.text import gguf_keys, gguf_metadata, load_text
from skerry.text.pretokenizers import PRE_TOKENIZERS, named
from tests.text.support import (
    folder_checkpoint,
    folder_text,
    llama_cpp_encoder,
    random_texts,
    save_sentencepiece,
    through_gguf,
    update_json,
    write_model,
)
from tests.text.tiny_tokenizer import CORPUS, SPECIAL_TOKENS, save_pipeline, save_tokenizer

VOCABULARIES = "qwen2 qwen35 llama-bpe llama-spm deepseek-llm deepseek-coder gpt-2 starcoder refact falcon mpt"


def edited(checkpoint, **changes):
    """The checkpoint as another writer would leave it: with none of Skerry's keys, and these changed or removed."""
    metadata = {**checkpoint.metadata, **{f"tokenizer.ggml.{key}": value for key, value in changes.items()}}
    kept = {key: value for key, value in metadata.items() if value is not None and ".skerry." not in key}
    return dataclasses.replace(checkpoint, metadata=kept)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_llama_cpps_vectors(llama_cpp, name):
    path = llama_cpp / "src" / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = load_text(open_checkpoint(path)).tokenizer
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == tokenizer.prefix + [int(token) for token in line.split()]
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_scores_give_llama_cpps_ids_on_random_text(llama_cpp, tmp_path):
    source = open_checkpoint(llama_cpp / "src" / "models" / "ggml-vocab-llama-spm.gguf")
    padded = write_model(tmp_path / "model.gguf", source, 32064)
    tokenizer = load_text(padded).tokenizer
    assert tokenizer.decode([32001]) == ""
    with llama_cpp_encoder(llama_cpp, padded.path) as encode:
        for text in random_texts(1000, extra=("<s>", "</s>", " " * 19, "aaaaa", "=====")):
            assert tokenizer.encode(text) == encode(text)
            assert tokenizer.decode(encode(text)) == text


@pytest.fixture(scope="module")
def unsplit_vocabulary():
    """Trained with no splitting, so that its merges cross wherever a wrong pattern would fail to split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=3000, special_tokens=list(SPECIAL_TOKENS), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(1500), trainer)
    return tokenizer.to_str()


@pytest.mark.parametrize("kind", PRE_TOKENIZERS, ids=lambda kind: kind.names[0])
def test_each_pre_tokenizer_is_recognized_and_splits_as_llama_cpp_does(llama_cpp, tmp_path, unsplit_vocabulary, kind):
    saved = Tokenizer.from_str(unsplit_vocabulary)
    saved.pre_tokenizer = kind.build()
    saved.model.ignore_merges = kind.whole_words
    save_pipeline(tmp_path, saved)
    written = write_model(tmp_path / "model.gguf", folder_checkpoint(tmp_path), 3008)
    recognized = named(written.metadata[gguf_keys.PRE])
    assert (recognized.patterns, recognized.whole_words) == (kind.patterns, kind.whole_words)
    tokenizer = load_text(edited(written)).tokenizer
    with llama_cpp_encoder(llama_cpp, written.path) as encode:
        for text in random_texts(150, extra=SPECIAL_TOKENS[2:]):
            if r"\p{Lu}" in kind.patterns[0]:  # llama.cpp only approximates these patterns' cases and marks
                text = "".join(character for character in text.lower() if category(character)[0] != "M")
            assert tokenizer.encode(text) == saved.encode(text).ids == encode(text), text


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "kimi-k2", "bailingmoe"])
def test_patterns_are_the_originals_that_llama_cpp_quotes(llama_cpp, name):
    sources = [(llama_cpp / "src" / "src" / file).read_text("utf-8") for file in ("llama-vocab.cpp", "unicode.cpp")]
    assert named(name).patterns[0] in "".join(sources).replace("\\\\", "\\")


@pytest.mark.parametrize("save", [save_tokenizer, save_sentencepiece])
def test_llama_cpp_gets_the_folders_ids(llama_cpp, tmp_path, save):
    saved = save(tmp_path)
    written = write_model(tmp_path / "model.gguf", folder_checkpoint(tmp_path))
    with llama_cpp_encoder(llama_cpp, written.path) as encode:
        for text in random_texts(200, extra=SPECIAL_TOKENS):
            assert encode(text) == saved.encode(text).ids


def save_unusual(folder):
    splits = [pre_tokenizers.Split(Regex("[aeiou]+"), "merged_with_next"), pre_tokenizers.ByteLevel(use_regex=False)]
    saved = save_tokenizer(folder, normalizer=normalizers.NFC(), pre_tokenizer=pre_tokenizers.Sequence(splits))
    saved.add_tokens([AddedToken("…", lstrip=True, rstrip=True), AddedToken("capital", single_word=True)])
    return save_pipeline(folder, saved)


def save_string_merges(folder):
    saved = save_tokenizer(folder)
    model = json.loads(saved.to_str())["model"]
    update_json(folder / "tokenizer.json", model=model | {"merges": [" ".join(merge) for merge in model["merges"]]})
    return saved


def save_merges_with_spaces(folder):
    saved = Tokenizer(models.BPE(unk_token="</s>"))
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=list(SPECIAL_TOKENS), show_progress=False)
    saved.train_from_iterator(CORPUS, trainer)
    return save_pipeline(folder, saved)


def save_unigram(folder):
    pieces = [*SPECIAL_TOKENS, "▁", "▁the", "he", *"abcdefghilnoprst"]
    saved = Tokenizer(models.Unigram([(piece, -1.5) for piece in pieces], unk_id=1))
    saved.pre_tokenizer, saved.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    saved.add_special_tokens(list(SPECIAL_TOKENS))
    return save_pipeline(folder, saved)


@pytest.mark.parametrize(
    "save",
    [save_tokenizer, save_sentencepiece, save_unusual, save_string_merges, save_merges_with_spaces, save_unigram],
)
def test_a_written_file_and_its_copy_give_the_ids_of_the_folder(tmp_path, save):
    saved = save(tmp_path)
    written = write_model(tmp_path / "model.gguf", folder_checkpoint(tmp_path))
    assert len(written.metadata[gguf_keys.TOKENS]) == 512
    from_folder = folder_text(tmp_path).tokenizer
    for checkpoint in (written, write_model(tmp_path / "copy.gguf", written, 520)):
        tokenizer = load_text(checkpoint).tokenizer
        for text in random_texts(100, extra=(*SPECIAL_TOKENS, "[PAD511]")):
            ids = saved.encode(text).ids
            assert tokenizer.encode(text) == from_folder.encode(text) == ids
            assert tokenizer.decode([*ids, 511]) == from_folder.decode(ids)


def test_a_pre_tokenizer_that_llama_cpp_lacks_is_reported(tmp_path, caplog):
    save_unusual(tmp_path)
    assert gguf_metadata(folder_checkpoint(tmp_path), 512)[gguf_keys.PRE].value == "default"
    assert "llama.cpp may not" in caplog.text


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_end_tokens_templates_and_sampling_survive(tmp_path, with_tokenizer):
    templates = {"default": "plain {{ messages[0].content }}", "tool_use": "{{ tools | length }}"}
    if with_tokenizer:
        save_tokenizer(tmp_path)
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.05}
    update_json(tmp_path / "generation_config.json", eos_token_id=[20, 21, 22, 23], **sampling)
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    update_json(tmp_path / "tokenizer_config.json", chat_template=listed)
    text = through_gguf(tmp_path, eos_token_id=30)
    assert text.end_tokens == {20, 21, 22, 23, 30} | ({1, 3} if with_tokenizer else set())
    assert text.template.sources == templates
    assert text.sampling_defaults == sampling
    assert (text.tokenizer is not None) == with_tokenizer


@pytest.fixture
def written(tmp_path):
    save_tokenizer(tmp_path)
    return write_model(tmp_path / "model.gguf", folder_checkpoint(tmp_path))


def test_end_tokens_of_another_writers_file(written):
    assert load_text(edited(written, eot_token_id=40, eom_token_id=41)).end_tokens == {1, 3, 40, 41}


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"pre": "novel"}, "'novel'"), ({"pre": None}, "pre is missing"), ({"model": "t5"}, "'t5'")],
)
def test_an_unknown_tokenizer_is_refused_by_name(written, changes, message):
    with pytest.raises(SkerryError, match=message):
        load_text(edited(written, **changes)).require_tokenizer()


@pytest.mark.parametrize(
    "changes", [{"merges": ["no such"]}, {"token_type": [1]}, {"tokens": 3}, {"eos_token_id": "x"}]
)
def test_a_damaged_tokenizer_is_refused(written, changes):
    with pytest.raises(SkerryError, match=r"model\.gguf is damaged"):
        load_text(edited(written, **changes))


def test_a_tokenizer_larger_than_its_model_is_refused(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(SkerryError, match="320 tokens but the model has only 300"):
        gguf_metadata(folder_checkpoint(tmp_path), 300)


def test_the_keys_are_those_of_the_gguf_package():
    known = {*vars(gguf.Keys.Tokenizer).values(), *vars(gguf.Keys.General).values()}
    ours = {value for name, value in vars(gguf_keys).items() if name.isupper() and isinstance(value, str)}
    ours |= {*gguf_keys.NAMED_TOKENS.values(), *gguf_keys.TURN_ENDS, *gguf_keys.SAMPLING.values()}
    assert ours - known == {gguf_keys.PIPELINE, gguf_keys.END_TOKENS}
    assert all(kind == gguf.TokenType[kind.name] for kind in gguf_keys.TokenType)
