"""Our own training loop, with its models, data and engines."""
