"""Writes llama.cpp's float32 logits for every token to stdout. Arguments: its bin folder, a GGUF, token ids."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path


class ModelParameters(ctypes.Structure):
    _fields_ = (("untouched", c_void_p * 32),)


class ContextParameters(ctypes.Structure):
    """llama_context_params in llama.h, as far as it is changed here."""

    _fields_ = (
        ("context", c_int32),
        ("batch_limits", c_int32 * 6),
        ("threads", c_int32 * 2),
        ("kinds", c_int32 * 4),
        ("flash_attention", c_int32),
        ("rope_and_defragmenting", c_float * 8),
        ("callback", c_void_p * 2),
        ("cache_types", c_int32 * 2),
        ("untouched", c_void_p * 32),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        ("count", c_int32),
        ("tokens", POINTER(c_int32)),
        ("embeddings_positions_and_sequences", c_void_p * 4),
        ("wants_logits", POINTER(c_int8)),
    )


def logits(libraries, path, tokens):
    library = ctypes.CDLL(str(next(Path(libraries).glob("libllama.*"))))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        if result is c_void_p and not value:
            sys.exit(f"llama_{name} failed")
        return c_void_p(value) if result is c_void_p else value

    call("backend_init", None)
    model = call(
        "model_load_from_file", c_void_p, c_char_p(path.encode()), call("model_default_params", ModelParameters)
    )
    parameters = call("context_default_params", ContextParameters)
    parameters.threads[:], parameters.flash_attention, parameters.cache_types[:] = (1, 1), 0, (0, 0)  # float32
    context = call("init_from_model", c_void_p, model, parameters)
    count = len(tokens)
    if call("decode", c_int32, context, Batch(count, (c_int32 * count)(*tokens), (), (c_int8 * count)(*[1] * count))):
        sys.exit("llama_decode failed")
    vocabulary = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
    return ctypes.string_at(call("get_logits", c_void_p, context), 4 * count * vocabulary)


if __name__ == "__main__":
    sys.stdout.buffer.write(logits(sys.argv[1], sys.argv[2], [int(token) for token in sys.argv[3:]]))
