"""`skerry serve`: each HTTP API is translated to a `Job`, and one thread runs every job's streams as a batch."""
