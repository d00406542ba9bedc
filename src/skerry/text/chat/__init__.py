"""Tool calls, reasoning and structured output: how each family writes them, and how to read and enforce that."""
