"""These tests run on a GPU where there is one, and otherwise, on fewer and smaller cases, in Triton's interpreter."""

import os
from importlib.util import find_spec

import pytest

if find_spec("triton") and find_spec("torch"):
    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it is imported
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def weights(tmp_path):
    from tests.gpu.random_models import RandomWeights

    return RandomWeights(tmp_path)


@pytest.fixture(autouse=True)
def interpreter_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on an array of one element for a loop bound, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(autouse=True)
def interpreter_masks(monkeypatch):
    """The interpreter broadcasts a scalar comparison as integers, and from Triton 3.9 refuses those as a mask."""
    from triton.runtime import interpreter

    load = interpreter.InterpreterBuilder.create_masked_load

    def load_with_boolean_mask(builder, pointers, mask, *rest):
        return load(builder, pointers, interpreter.TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", load_with_boolean_mask)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It patches the whole language again at every call within a kernel, which takes most of its time."""
    from triton.runtime import interpreter

    launch, patch, seen = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **options):
        seen.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        is_triton_s = function.__module__.startswith("triton.")
        if is_triton_s not in seen:
            seen.add(is_triton_s)
            return patch(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(
        interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
    )
