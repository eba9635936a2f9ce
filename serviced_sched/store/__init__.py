"""Durable, watchable records: one interface over ZooKeeper and SQLite."""
