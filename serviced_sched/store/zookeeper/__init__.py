"""Keeps the records in ZooKeeper. Start with `store.py`."""
