import textwrap

import pytest

from tests.models.conftest import tiny

__all__ = ["tiny"]


@pytest.fixture
def rule_file(tmp_path):
    def write(text, name="règles 1.yaml"):
        (tmp_path / name).write_bytes(textwrap.dedent(text).lstrip("\n").encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For quantized models and prefixes. Compiled kernels stay shared."""
    for module in ("skerry.quantization.cached", "skerry.api.starting.persistence"):
        monkeypatch.setattr(f"{module}.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"
