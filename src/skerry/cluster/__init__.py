"""One model on the nodes of a Ray cluster. Importing this package does not import Ray; most of its modules do."""

from urllib.parse import urlsplit

from skerry import extras
from skerry.errors import SkerryError

_USUAL_PORT = 6379


def checked_address(given: object) -> str:
    """As `host:port` or `auto`. Refuses an installation without Ray."""
    text = given.strip() if isinstance(given, str) else ""
    try:
        parts = urlsplit(f"//{text}")
        host, port = parts.netloc == text and parts.hostname, parts.port or _USUAL_PORT
    except ValueError:
        host = None
    if not host or "@" in text:
        raise SkerryError(
            f"cluster takes the address that `ray start --head` printed, such as 10.0.0.1:6379, or auto; not {given!r}."
        )
    extras.require("ray", "cluster", "--cluster")
    return "auto" if text.lower() == "auto" else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
