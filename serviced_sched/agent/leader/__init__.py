"""The leader takes the lock, plans, and commits. Start with `cycle.py`."""
