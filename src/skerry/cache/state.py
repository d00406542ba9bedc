"""What recurrent layers store. Its size is fixed, so a sequence has one slot of it in place of pages."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """What one operation carries from token to token, as float32. It is zero when a sequence starts.

    Backends bind memory to it by identity, since a layer may have several of one shape.
    """

    shape: tuple[int, ...]

    @property
    def bytes_per_sequence(self) -> int:
        return 4 * math.prod(self.shape)
