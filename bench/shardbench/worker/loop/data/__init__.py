"""Batches that depend on the seed and the step alone."""
