"""Joining a Ray cluster. Ray gives a process one connection, so models share it, and it may be the program's own."""

import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar
from urllib.parse import urlsplit

import ray

from skerry.errors import SkerryError

_CONNECTING_SECONDS = 5
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_JOINING_TRIES = "RAY_gcs_server_port_wait_time_s"  # Ray's own twenty take many minutes if `auto` finds a stale address


class Connection:
    """Skerry leaves the cluster when the last of these is closed, but only if it was Skerry that joined."""

    _lock: ClassVar = threading.RLock()
    _of_our_own: ClassVar[set["Connection"]] = set()

    def __init__(self, address: str) -> None:
        with self._lock:
            if ray.is_initialized():
                _check_same(address, str(ray.get_runtime_context().gcs_address))
                is_ours = any(other.is_open for other in self._of_our_own)
            else:
                _join(address)
                is_ours = True
            self._session: str | None = _session()
            if is_ours:
                self._of_our_own.add(self)

    @property
    def is_open(self) -> bool:
        """Ask before using Ray, which starts a cluster of its own if the program has left this one."""
        return self._session is not None and self._session == _session()

    def close(self) -> None:
        with self._lock:
            was_ours = self in self._of_our_own and self.is_open
            self._of_our_own.discard(self)
            self._session = None
            if was_ours and not any(other.is_open for other in self._of_our_own):
                ray.shutdown()


def _session() -> str | None:
    """A forked child has none of its parent's."""
    return f"{os.getpid()} {ray.get_runtime_context().get_worker_id()}" if ray.is_initialized() else None


def _join(address: str) -> None:
    if address != "auto":
        _knock(address)
    try:
        with _leaving_the_process_as_it_is():
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise SkerryError(
            f"The Ray cluster at {address} and this process do not agree on authentication. Copy the head's "
            "~/.ray/auth_token to this machine, and set RAY_AUTH_MODE as it was when the cluster started."
        ) from None
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0]
        raise SkerryError(
            f"Cannot join a Ray cluster at {address}. Give the address that `ray start --head` printed, and run Skerry "
            f"on a machine that has joined with `ray start`. Ray says: {cause}"
        ) from None


def _knock(address: str) -> None:
    """Ray itself tries for most of a minute. Its head speaks gRPC, and so opens with HTTP/2's SETTINGS frame."""
    try:
        with socket.create_connection(_host_and_port(address), _CONNECTING_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                head.sendall(_HTTP2_PREFACE)
                if head.recv(4, socket.MSG_WAITALL)[3:] != b"\x04":
                    raise ConnectionError("something else listens there")
    except (OSError, UnicodeError) as error:
        raise SkerryError(
            f"No Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}. "
            "Start one with `ray start --head`, and give the address that it prints."
        ) from None


@contextmanager
def _leaving_the_process_as_it_is() -> Iterator[None]:
    on_termination, is_ours = signal.getsignal(signal.SIGTERM), _JOINING_TRIES not in os.environ
    os.environ.setdefault(_JOINING_TRIES, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_JOINING_TRIES]
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)


def _check_same(asked: str, joined: str) -> None:
    if asked == "auto":
        return
    (host, port), (joined_host, joined_port) = _host_and_port(asked), _host_and_port(joined)
    ours = _addresses(host)
    is_local = any(ipaddress.ip_address(each).is_loopback for each in ours)  # Ray goes by the outward address
    if port != joined_port or not (is_local or ours & _addresses(joined_host)):
        raise SkerryError(
            f"This process has joined the Ray cluster at {joined}, and cannot also join {asked}. "
            "Give that address, or first close the models on it and call ray.shutdown()."
        )


def _host_and_port(address: str) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    return parts.hostname or "", parts.port or 0


def _addresses(host: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()
