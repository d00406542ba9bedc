"""Runs many sequences at once. A step is schedule → executor → sample, and only the executor sees tensors."""

from skerry.engine.engine import Engine
from skerry.engine.logprobs import Logprobs
from skerry.engine.requests import Constraint, Generation, Request, Scoring
from skerry.engine.sampler import Sampler, Sampling
from skerry.engine.statistics import Statistics

__all__ = ["Constraint", "Engine", "Generation", "Logprobs", "Request", "Sampler", "Sampling", "Scoring", "Statistics"]
