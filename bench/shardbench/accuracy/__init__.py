"""Checks predictions against real GPUs.

A file of runs, a run folder, the 2023 study and `selfcheck` each give `RealRun`s. `scoring.py` turns a real run and its
prediction into errors, and `ranges.py` turns past errors into the likely range of a new prediction.
"""
