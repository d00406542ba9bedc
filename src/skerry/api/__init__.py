"""The one place that wires the parts together. `skerry` itself exports what most users need from here.

`loading.load` checks `load_options` and opens `sources`, goes through `placing` and `starting`, and returns a
`model.Model`, whose calls are made of `answering`. The other ways in are `quantizing`, `inspection`, `measuring` and
`housekeeping`.
"""
