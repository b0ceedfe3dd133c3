"""Runs a few of a job's ranks side by side, each in its own process, and lets them talk to each other."""
