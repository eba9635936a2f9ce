"""Starting an agent or a local cluster."""
