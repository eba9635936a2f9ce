"""The store on ZooKeeper."""
