from types import SimpleNamespace

import pytest

import skerry
from tests.api.tiny_chat import save_chat_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèle [bold] x")
    reference, tokenizer = save_chat_model(folder)
    return SimpleNamespace(folder=folder, reference=reference, tokenizer=tokenizer)


@pytest.fixture(scope="session")
def model(tiny):
    with skerry.load(tiny.folder) as loaded:
        yield loaded
