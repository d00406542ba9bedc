"""The requests that go to the hub, with their failures as plain messages.

They run on the calling thread, one file at a time. The client's own thread pool would hold up Ctrl-C.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from skerry.checkpoints.hub_address import MAIN, Address
from skerry.checkpoints.hub_cache import COMMIT
from skerry.errors import SkerryError

_BRIEF_SECONDS = 5
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


def _explain(repository: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    log_in = "run `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"{repository} is gated. Ask for access at {constants.ENDPOINT}/{repository}, then {log_in}."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{repository} was not found, as a local path or as a model on the hub. "
                f"Check the spelling; if the model is private, {log_in}."
            )
        case errors.RevisionNotFoundError():
            return f"{repository} has no such branch, tag or commit. Check what follows the @."
        case errors.OfflineModeIsEnabled():
            return (
                f"{repository} is not fully downloaded, and the hub is switched off. "
                "Check the spelling, or unset HF_HUB_OFFLINE."
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            remedies: dict[int, str] = {
                HTTPStatus.UNAUTHORIZED: f"Your token may have expired: {log_in}",
                HTTPStatus.FORBIDDEN: f"Check the spelling. If the model is closed to your token, {log_in}",
                HTTPStatus.NOT_FOUND: "Check the model's name, and HF_ENDPOINT if it is set",
            }
            return f"The hub answered HTTP {status} for {repository}. {remedies.get(status, 'Try later')}."
        case OSError() if error.errno in _DISK_ERRORS or error.filename:
            return (
                f"Cannot save {repository} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HUB_CACHE to another folder."
            )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{repository} is not fully downloaded, and {constants.ENDPOINT} cannot be reached ({cause}). "
        "Check the connection and run this again, or give a local path."
    )


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on the errors of its transports, which share no base class
        raise SkerryError(_explain(repository, error)) from error


def list_files(address: Address, briefly: bool) -> tuple[str, list[str]]:
    """The revision's commit, and the names of its files. Ask `briefly` where the answer can be done without."""
    from huggingface_hub import constants, model_info

    seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT  # by default the client would wait for ever
    with _explained(address.repository):
        info = model_info(
            address.repository,
            revision=None if address.revision == MAIN else address.revision,
            timeout=min(seconds, _BRIEF_SECONDS) if briefly else seconds,
        )
        if not info.sha or not COMMIT.fullmatch(info.sha):
            raise ValueError("its answer names no commit")
        return info.sha, [file.rfilename for file in info.siblings or ()]


def read_range(repository: str, commit: str, name: str, start: int, stop: int) -> bytes:
    """Part of a file, which is not kept. It is short if the file ends first."""
    from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    with _explained(repository):
        url = hf_hub_url(repository, name, revision=commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as reply:
            if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            hf_raise_for_status(reply)
            first = start if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0  # a mirror may ignore the range
            received = bytearray()
            for chunk in reply.iter_bytes():
                received += chunk
                if first + len(received) >= stop:
                    break
            return bytes(received[start - first : stop - first])


def download(repository: str, commit: str, name: str) -> Path:
    """A file's path in the cache. If it is not there yet, it is downloaded with a progress bar on stderr."""
    import huggingface_hub

    with _explained(repository):
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
