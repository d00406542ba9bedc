"""Texts to try, and ways to load a tokenizer without a model round it."""

import ctypes
import json
import random
from contextlib import contextmanager

import numpy as np
from gguf import GGUFValue, GGUFValueType
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from skerry.checkpoints import Checkpoint, open_checkpoint
from skerry.checkpoints.gguf_writer import PlannedTensor, write_gguf
from skerry.formats.ggml import F32
from skerry.text import gguf_metadata, load_text
from tests.text.tiny_tokenizer import CORPUS, SPECIAL_TOKENS, save_pipeline

FRAGMENTS = (
    *" ".join(CORPUS).split(" "),
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "'s", "'LL", "2024", "½", "e\u0301", "ǅ", "\u3000"),
    *("한국어", "ไทย", "हिन्दी", "カタカナ", "camelCaseWord", "a/b", "…", "<", "|>", "🦙", "\u00a0"),
)


def random_texts(count, seed=0, extra=()):
    chooser = random.Random(seed)
    return ["".join(chooser.choices((*FRAGMENTS, *extra * 8), k=chooser.randrange(14))) for _ in range(count)]


def folder_checkpoint(folder, **config):
    return Checkpoint("huggingface", folder, config, {})


def folder_text(folder, **config):
    return load_text(folder_checkpoint(folder, **config))


def encode_chat(text, *conversation):
    prompt = text.render_chat(*conversation)
    return text.tokenizer.encode_shielded(prompt)


def real_templates(llama_cpp):
    paths = sorted((llama_cpp / "src" / "models" / "templates").glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths}


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text("utf-8")) if path.exists() else {}) | changes), "utf-8")


def save_sentencepiece(folder, scheme="normalizer"):
    """A tokenizer like Llama 2's. Its leading space comes from a normalizer, or from one of Metaspace's schemes."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS[:3], trainers.BpeTrainer(vocab_size=150, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    spellings = ["<unk>", *SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if scheme == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", *SPECIAL_TOKENS])
    return save_pipeline(folder, tokenizer)


def write_model(path, checkpoint, vocabulary=512):
    """The smallest model that llama.cpp loads, with the checkpoint's text metadata."""
    width = 8
    counts = {"context_length": 64, "embedding_length": width, "block_count": 1, "feed_forward_length": width}
    counts |= {"attention.head_count": 1, "vocab_size": vocabulary}
    metadata = {f"llama.{key}": GGUFValue(value, GGUFValueType.UINT32) for key, value in counts.items()}
    metadata["llama.attention.layer_norm_rms_epsilon"] = GGUFValue(1e-5, GGUFValueType.FLOAT32)
    metadata["general.architecture"] = GGUFValue("llama", GGUFValueType.STRING)
    shapes = {"token_embd": (vocabulary, width)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (width, width)
    tensors = [
        PlannedTensor(f"{name}.weight", F32, shape, lambda shape=shape: iter([np.zeros(shape, np.float32)]))
        for name, shape in shapes.items()
    ]
    write_gguf(path, metadata | gguf_metadata(checkpoint, vocabulary), tensors, force=True)
    return open_checkpoint(path)


def through_gguf(folder, **config):
    return load_text(write_model(folder / "model.gguf", folder_checkpoint(folder, **config)))


class _ModelParameters(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 64),)  # larger than the real one, and only handed back


@contextmanager
def llama_cpp_encoder(home, path):
    """llama.cpp's own tokenizer for a model file, as a function from text to ids."""
    library = ctypes.CDLL(str(next((home / "bin").glob("libllama.*"))))
    library.llama_model_default_params.restype = _ModelParameters
    library.llama_model_load_from_file.restype = library.llama_model_get_vocab.restype = ctypes.c_void_p
    library.llama_backend_init()
    model = ctypes.c_void_p(library.llama_model_load_from_file(bytes(path), library.llama_model_default_params()))
    assert model, f"llama.cpp refused {path}"
    vocabulary = ctypes.c_void_p(library.llama_model_get_vocab(model))

    def encode(text):
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        return ids[: library.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)]

    try:
        yield encode
    finally:
        library.llama_model_free(model)
