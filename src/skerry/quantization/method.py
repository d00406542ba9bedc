"""How a user wants a model quantized, and what comes of that before it is written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.quantization.exports import Output, Plan, Recipe
from skerry.rules import Rule
from skerry.weights import Weight

if TYPE_CHECKING:
    from skerry.quantization.rounding.stage import Rounder

EFFORTS = ("fast", "calibrated", "tuned")
CALIBRATION_TOKENS = 100_000  # by default, which takes in all of Skerry's own text


@dataclass(frozen=True)
class Method:
    effort: str
    size: int | None = None  # of the output, in bytes; the formats are then chosen by measurement
    rules: Sequence[Rule] = ()
    calibration: Path | None = None  # text, or llama.cpp's importance matrix
    calibration_tokens: int = CALIBRATION_TOKENS
    seed: int = 0
    devices: Sequence[str] = ("cpu",)  # for tuning
    rounder: "Rounder | None" = None  # in place of this machine's threads


@dataclass(frozen=True)
class Divergence:
    tokens: int
    kl_divergence: float  # the mean of KL(source ‖ quantized), in nats
    top1_agreement: float

    def described(self) -> dict[str, str]:
        return {
            f"KL divergence on {self.tokens:,} held-out tokens": f"{self.kl_divergence:.4f}",
            "same likeliest token": f"{self.top1_agreement:.1%}",
        }


@dataclass(frozen=True)
class Quantized:
    plan: Plan
    weights: Mapping[Weight, Weight]
    recipe: Recipe
    divergence: Divergence | None = None
    chosen: Collection[Weight] = ()  # by measurement


def uncalibrated(output: Output, plan: Plan, recipe: Recipe) -> Quantized:
    """Each weight is rounded as it is written."""
    return Quantized(plan, output.encoded_plan(plan), recipe)
