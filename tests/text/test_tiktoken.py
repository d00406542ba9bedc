"""Moonshot's vocabulary file, against the tiktoken library."""

import base64
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from skerry.errors import SkerryError
from skerry.text import load_text
from skerry.text.tokenizer import BYTE_OF_CHARACTER
from tests.text.support import FRAGMENTS, folder_checkpoint, folder_text, llama_cpp_encoder, random_texts, write_model
from tests.text.tiny_tokenizer import CORPUS

# The pat_str of Moonshot's TikTokenTokenizer.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RANKS = 600
DECLARED = {RANKS: "[BOS]", RANKS + 1: "[EOS]", RANKS + 2: "<|im_end|>", RANKS + 9: "<think>", RANKS + 255: "[PAD]"}
EXTRA = ("[BOS]", "<|im_end|>", "<think>", f"<|reserved_token_{RANKS + 5}|>", "汉字abc", "々。", "aaaaa", "zqzq")
TEXTS = random_texts(400, extra=EXTRA)


@pytest.fixture(scope="module")
def ranks():
    """Trained across words, so that a wrong split shows. No merge leads to the last token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=RANKS - 1, initial_alphabet=list(BYTE_OF_CHARACTER), max_token_length=8, show_progress=False
    )
    trained.train_from_iterator([*CORPUS, *FRAGMENTS, *random_texts(300, 1, ("aaaaa", "汉字abc"))], trainer)
    found = {b"".join(map(BYTE_OF_CHARACTER.get, token)): rank for token, rank in trained.get_vocab().items()}
    return found | {b"zqzq": RANKS - 1}


def save(folder, ranks, ending="\n", tokenizer_class="TikTokenTokenizer"):
    lines = (f"{base64.b64encode(token).decode()} {rank}{ending}" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes("".join(lines).encode())
    added = {token: {"content": content, "special": content != "<think>"} for token, content in DECLARED.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": tokenizer_class}))
    return folder


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_ids_are_tiktokens_from_the_folder_and_from_gguf(tmp_path, ranks, ending):
    special = {DECLARED.get(token, f"<|reserved_token_{token}|>"): token for token in range(RANKS, RANKS + 256)}
    oracle = pytest.importorskip("tiktoken").Encoding(
        "", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    folder = folder_checkpoint(save(tmp_path, ranks, ending))
    for checkpoint in (folder, write_model(tmp_path / "model.gguf", folder, RANKS + 256)):
        text = load_text(checkpoint)
        assert text.end_tokens == {RANKS + 1, RANKS + 2}
        for sample in TEXTS:
            assert text.tokenizer.encode(sample) == oracle.encode(sample, allowed_special="all")
            assert text.tokenizer.decode(oracle.encode(sample, allowed_special="all")) == sample


def test_llama_cpp_reads_the_gguf(tmp_path, ranks, llama_cpp):
    written = write_model(tmp_path / "model.gguf", folder_checkpoint(save(tmp_path, ranks)), RANKS + 256)
    assert written.metadata["tokenizer.ggml.pre"] == "kimi-k2"
    tokenizer = folder_text(tmp_path).tokenizer
    with llama_cpp_encoder(llama_cpp, written.path) as encode:
        for sample in (*CORPUS, "[BOS]<think>汉字abc 12345<|im_end|>"):
            assert encode(sample) == tokenizer.encode(sample)


def test_another_makers_file_is_not_guessed_at(tmp_path, ranks):
    with pytest.raises(SkerryError, match=r"has tiktoken\.model but no tokenizer\.json"):
        folder_text(save(tmp_path, ranks, tokenizer_class="Other")).require_tokenizer()


@pytest.mark.parametrize("line", ["!!! 600", "enp6enp6 7", "enp6enp6", "enp6enp6 x", "IQ== 600"])
def test_a_damaged_file_is_named(tmp_path, ranks, line):
    with (save(tmp_path, ranks) / "tiktoken.model").open("a") as file:
        file.write(line)
    with pytest.raises(SkerryError, match=r"tiktoken\.model is not a valid vocabulary"):
        folder_text(tmp_path)
