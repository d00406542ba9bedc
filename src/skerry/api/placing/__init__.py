"""What this machine has, what a model needs of it, and so where each part goes."""
