"""`Ops` in plain torch. skerry.ops says what each operation means."""

from skerry.backends.torch.ops.attention import AttentionOps
from skerry.backends.torch.ops.experts import ExpertOps
from skerry.backends.torch.ops.recurrent import RecurrentOps
from skerry.backends.torch.ops.streams import StreamOps


class TorchOps(AttentionOps, ExpertOps, RecurrentOps, StreamOps):
    """One step's operations. Without a cache, each chunk is a whole sequence, and gradients flow through it."""
