"""The gated delta rule a run of tokens at a time, so that the backward pass keeps a state for each run, not token."""

import torch
from torch import Tensor

_RUN = 16
_LEAST_LOG_DECAY = -30.0  # keeps the running sums precise


def recall_in_runs(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """As `RecurrentOps._recall`. What a run's tokens write to the state solves one triangular system."""
    terms = queries, keys, values, log_decays.clamp(min=_LEAST_LOG_DECAY), shares
    outputs = []
    for query, key, value, log_decay, share in zip(
        *(x.flatten(2).transpose(0, 1).split(_RUN, 1) for x in terms), strict=True
    ):
        elapsed = log_decay.cumsum(1)  # [heads, tokens, 1 or key size]
        between = (elapsed[:, :, None] - elapsed[:, None]).clamp(max=0).exp()
        asking = torch.stack((key, query))
        if between.shape[-1] == 1:
            overlaps = asking @ key.mT * between[..., 0]
        else:
            overlaps = torch.einsum("ahtc,htsc->ahts", asking, between * key[:, None])
        known, recalled = asking * elapsed.exp() @ state
        system = share * overlaps[0].tril(-1)
        written = torch.linalg.solve_triangular(system, share * (value - known), upper=False, unitriangular=True)
        outputs.append(recalled + overlaps[1].tril() @ written)
        state = state * elapsed[:, -1, :, None].exp() + (key * between[:, -1]).mT @ written
    return torch.cat(outputs, 1).transpose(0, 1), state
