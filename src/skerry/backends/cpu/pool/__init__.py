"""Experts that stay in their files, and are packed into a bounded pool as steps need them."""

from skerry.backends.cpu.pool.experts import least_pool_bytes
from skerry.backends.cpu.pool.loan import Loan
from skerry.backends.cpu.pool.pool import ExpertPool

__all__ = ["ExpertPool", "Loan", "least_pool_bytes"]
