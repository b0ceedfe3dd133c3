"""Records what a rank does: sees each operator, gives small tensors their values, and logs the work."""
