"""One model on several devices: stages of blocks, and experts that run away from their block."""
