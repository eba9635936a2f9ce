"""Runs the ZooKeeper member of a scheduler's host, when the cluster manages its own ZooKeeper."""
