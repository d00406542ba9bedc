"""What the server takes from a client, and how long it waits."""

from dataclasses import dataclass

MOST_CHOICES = 128  # answers to one request
MOST_STOPS, LONGEST_STOP = 64, 1024  # the thread that runs the steps searches for each one
MOST_BRACKETS = 300_000  # { and [ in a body. An object of two bytes takes a kilobyte once it is checked


@dataclass(frozen=True)
class Limits:
    """Times are in seconds."""

    queue: int = 256  # answers that are running or waiting
    body_bytes: int = 16 << 20
    heartbeat: float = 5
    status_wait: float = 20  # how long an answer that is not streamed keeps its headers back, in case it fails
    client_wait: float = 60  # for a client that has stopped sending or reading
    idle_step: float = 60  # a step that computes nothing for this long has stalled
    busy_step: float = 900  # and so has one that takes this long, unless earlier steps were slow too
    last_words: float = 2  # how long /health reports a failed engine before the process exits
