"""The architectures that Skerry runs."""

from skerry.models.granitemoe import GRANITE_MOE
from skerry.models.llama import LLAMA

ARCHITECTURES = (GRANITE_MOE, LLAMA)
