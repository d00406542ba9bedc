import pytest

import skerry
from skerry.server.limits import Limits
from tests.api.tiny_chat import save_chat_model
from tests.server.harness import TEMPLATE, Puppet, Served


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny"
    save_chat_model(folder, max_position_embeddings=2048)
    (folder.parent / "template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def model(folder):
    with skerry.load(folder, threads=1, chat_template=folder.parent / "template.jinja") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def served(model):
    """It ends with its module, or its connections would close while other tests count open files."""
    with Served(model, Limits(queue=32, body_bytes=1 << 16, heartbeat=0.05)) as running:
        yield running


@pytest.fixture
def puppet(model):
    steering = Puppet(model)
    yield steering
    steering.leave()


@pytest.fixture
def seen(model, monkeypatch):
    """The text of each prompt that reaches the engine."""
    prompts, submit = [], model._engine.submit
    monkeypatch.setattr(model._engine, "submit", lambda r: (prompts.append(model.decode(r.tokens)), submit(r)))
    return prompts
