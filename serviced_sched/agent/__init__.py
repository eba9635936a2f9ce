"""The leader loop and the worker loop."""
