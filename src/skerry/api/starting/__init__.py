"""From an opened model to a running executor, on this machine or on a cluster."""
