"""The largest sizes that the operations are given. Settings are read within them, and the CPU kernels rely on them."""

MOST_EXPERTS = 4096  # in a layer
MOST_ACTIVE_EXPERTS = 256
MOST_HEAD_CHANNELS = 2048
MOST_DELTA_HEADS = 1024
MOST_INDEX_HEADS = 128
MOST_TAPS = 64  # of a convolution
