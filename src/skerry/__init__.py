"""Skerry quantizes mixture-of-experts language models and runs them on the machine you have."""
