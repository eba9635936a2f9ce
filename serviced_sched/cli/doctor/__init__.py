"""`doctor`: checks of a host and its cluster."""
