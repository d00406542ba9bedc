"""Packages that only some features need, and how to get them."""

from importlib.util import find_spec

from skerry.errors import SkerryError


def how_to_install(extra: str) -> str:
    """By path and never by name: on PyPI, that name may be someone else's."""
    return f'Install the `{extra}` extra: in your clone of Skerry, run pip install ".[{extra}]"'


def require(package: str, extra: str, purpose: str, otherwise: str = "") -> None:
    """Refuses to go on without `package`, and does not import it."""
    if find_spec(package) is None:
        raise SkerryError(f"{purpose} needs {package}, which is not installed. {how_to_install(extra)}{otherwise}")
