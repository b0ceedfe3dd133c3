"""Turns the ranks' logs and a cluster into timelines, step times and deadlocks. It needs no torch."""
