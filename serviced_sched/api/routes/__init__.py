"""The HTTP routes, in groups."""
