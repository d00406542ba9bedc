"""Rules and a model give a plan: the number format of each weight, and the device of each part."""

from skerry.planning.formats import format_rules, gguf_formats, plan_formats
from skerry.planning.remarks import idle_rules

__all__ = ["format_rules", "gguf_formats", "idle_rules", "plan_formats"]
