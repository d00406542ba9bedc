"""Hugging Face folders. `planner` gives each weight a format, `writer` writes, and a `Dialect` holds what differs."""
