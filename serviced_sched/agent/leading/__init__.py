"""The leader loop."""
