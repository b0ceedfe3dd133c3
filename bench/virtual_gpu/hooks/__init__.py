"""General ways to hook into Python and torch. They work on any device, so watchers of a real GPU use them too."""
