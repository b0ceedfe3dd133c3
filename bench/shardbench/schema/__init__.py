"""The data that crosses processes and files: settings, specs, records and results. Standard library only."""

__version__ = "0.1.0"
