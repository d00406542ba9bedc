from concurrent.futures import ThreadPoolExecutor

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import pytest

from tests.calibration.support import save_structured
from tests.models.conftest import tiny  # noqa: F401


@pytest.fixture(scope="session")
def structured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèle structuré")
    return folder, save_structured(folder)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as executor:
        yield executor
