import pytest

from skerry.backends.cpu.vector import runnable


@pytest.fixture(params=runnable(), ids=lambda isa: isa.name)
def isa(request):
    return request.param
