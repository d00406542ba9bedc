"""Rules and a model give a plan: the number format of each weight."""

from skerry.planning.formats import plan_formats

__all__ = ["plan_formats"]
