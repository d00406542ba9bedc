"""The readable reference: every operation in float32, differentiable, on any torch device."""
