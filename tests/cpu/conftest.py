import numpy as np
import pytest

from skerry.backends.cpu.vector import runnable
from tests.cpu.harness import Store


@pytest.fixture(params=runnable(), ids=lambda isa: isa.name)
def isa(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
