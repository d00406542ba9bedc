"""Learning, from the engine's own forward, what each matrix's inputs are like and how much its errors matter."""

from skerry.quantization.calibration.probes import probe_format
from skerry.quantization.calibration.samples import Samples, Sequences, draw_samples
from skerry.quantization.calibration.statistics import Statistics, calibrated

__all__ = ["Samples", "Sequences", "Statistics", "calibrated", "draw_samples", "probe_format"]
