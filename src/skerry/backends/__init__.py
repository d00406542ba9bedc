"""Backends: each provides the operations, and an executor that runs a model over them."""
