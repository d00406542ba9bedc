import pytest

import skerry
from tests.api.tiny_chat import save_chat_model
from tests.chat.samples import TEMPLATES

# Wide enough for every format, with room for the longest benchmark in the manual.
SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 8192,
}


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A tiny chat model that calls tools, as a folder and as a GGUF file."""
    root = tmp_path_factory.mktemp("manual")
    folder, file = root / "folder", root / "model.gguf"
    save_chat_model(folder, **SHAPE)
    (folder / "chat_template.jinja").write_text(TEMPLATES["Hermes"], "utf-8")
    skerry.quantize(folder, file, scheme="Q8_0", effort="fast")
    return folder, file
