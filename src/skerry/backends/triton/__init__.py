"""Runs a model on an NVIDIA GPU, with Triton kernels that work from packed weights."""
