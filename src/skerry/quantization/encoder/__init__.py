"""Numbers to the stored bytes of any format, by kernels generated from the format's description."""

from skerry.quantization.encoder.encoder import Encoder, UnstorableError

__all__ = ["Encoder", "UnstorableError"]
