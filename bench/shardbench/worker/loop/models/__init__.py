"""Models from transformers, with weights that are made one parameter at a time."""
