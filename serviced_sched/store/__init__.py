"""The store holds the cluster's records, and reports changes. It runs on ZooKeeper or SQLite."""
