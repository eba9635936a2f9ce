"""Moves local data to another host, with the instances that use it. Start with `steps.py`."""
