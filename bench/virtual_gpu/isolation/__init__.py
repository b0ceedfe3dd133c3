"""Keeps a command that is being benchmarked from the user's files and services. See docs/held-back.md."""
