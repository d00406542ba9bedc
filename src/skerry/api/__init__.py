"""The one place that wires the parts together. `skerry` itself exports what most users need from here."""
