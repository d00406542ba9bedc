"""Runs many sequences at once. A step is schedule → executor → sample, and only the executor sees tensors."""

from skerry.engine.engine import Engine
from skerry.engine.requests import Generation, Request, Scoring
from skerry.engine.sampler import Sampler, Sampling

__all__ = ["Engine", "Generation", "Request", "Sampler", "Sampling", "Scoring"]
