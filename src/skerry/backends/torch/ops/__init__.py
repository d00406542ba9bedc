"""`Ops` in plain torch. skerry.ops says what each operation means."""

from skerry.backends.torch.ops.attention import AttentionOps
from skerry.backends.torch.ops.experts import ExpertOps
from skerry.backends.torch.ops.recurrent import RecurrentOps


class TorchOps(AttentionOps, ExpertOps, RecurrentOps):
    """One step's operations. Without a cache, each chunk is a whole sequence, and gradients flow through it."""
