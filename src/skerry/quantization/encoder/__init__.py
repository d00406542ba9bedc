"""Numbers to the stored bytes of any format, by kernels generated from the format's description.

`kernel` puts a block in each lane and hands it to a search. `search` and `grid` serve the formats that have a step and
a minimum, and `run_search` and `runs` serve IQ2 and IQ3. `storage` packs what they find.
"""

from skerry.quantization.encoder.encoder import Encoder, UnstorableError

__all__ = ["Encoder", "UnstorableError"]
