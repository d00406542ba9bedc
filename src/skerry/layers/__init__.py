"""The parts that architectures are built from. Each is a frozen dataclass with one `forward` over `Ops`."""
