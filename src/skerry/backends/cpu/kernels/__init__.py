"""Kernel generators: Python functions in the vector language."""
