"""Where the server listens. It is settled before the model loads, so that a mistake costs no wait."""

import ipaddress
import socket

from skerry.errors import SkerryError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise SkerryError("The API key must be one or more ASCII characters, with no spaces. Give another.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SkerryError(
            f"--host {host!r} is not an address. Give one of this machine's, such as 127.0.0.1."
        ) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if api_key is None and not is_loopback(str(address[0])):
        raise SkerryError(
            f"Other machines could reach a server on {host}. Give --api-key or set SKERRY_API_KEY, or leave out --host."
        )
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]  # the rest repeats the address
        raise SkerryError(f"Cannot listen on {host}, port {port}: {cause}. Give another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
