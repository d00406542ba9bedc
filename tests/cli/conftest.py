from tests.api.conftest import model, tiny

__all__ = ["model", "tiny"]
