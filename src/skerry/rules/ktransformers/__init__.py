"""KTransformers' rule files, translated to Skerry's rules. Their class names are labels, and are never imported."""

from skerry.rules.ktransformers.injections import read_injection
from skerry.rules.ktransformers.translation import Injections

__all__ = ["Injections", "read_injection"]
