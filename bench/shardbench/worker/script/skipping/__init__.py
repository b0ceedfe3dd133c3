"""Lets a prediction follow a long job, by skipping the model calls that need no more memory than an earlier one."""
