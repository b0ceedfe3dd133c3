"""The configs and code that a plan writes, so that its choice can be trained with."""
