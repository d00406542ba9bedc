import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import pytest

from tests.models.conftest import tiny  # noqa: F401  (a fixture)
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A llama with biases, whose rows of 256 take K-quants and whose rows of 160 do not."""
    folder = tmp_path_factory.mktemp("dense")
    save_tiny(folder, "llama", dtype="bfloat16", hidden_size=256, attention_bias=True)
    return folder


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    save_tiny(folder, "granitemoe", dtype="bfloat16", hidden_size=256)
    return folder
