"""The CPU backend: kernels generated for this processor, replayed on a team of threads."""
