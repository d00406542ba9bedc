"""The one place that wires the parts together. `skerry` itself exports what most users need from here.

Start at `loading.load`, which returns a `model.Model`, and at `quantizing.quantize`. The other files are their steps.
"""
