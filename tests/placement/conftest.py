import shutil

import pytest

from skerry.api.placing import devices
from tests.models.conftest import tiny

__all__ = ["tiny"]


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "rules.yaml").write_text("- match: {role: expert}\n  generate_device: cpu\n")
    return tmp_path / "rules.yaml"


@pytest.fixture
def card(monkeypatch, tiny, tmp_path):
    """A fresh path to a model, on a machine where `auto` finds a device and RAM is ample."""
    monkeypatch.setattr(devices, "_cards", lambda: ["cpu:1"])
    for amount in ("free_memory", "memory_limit"):
        monkeypatch.setattr(devices, amount, lambda: 16 << 30)
    return shutil.copytree(tiny("granite").folder, tmp_path / "model")
