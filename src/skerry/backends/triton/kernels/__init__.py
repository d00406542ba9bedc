"""Triton kernels, each beside the function that launches it. Activations are contiguous float32 [tokens, width]."""
