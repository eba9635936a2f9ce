"""Whether the cluster survives a loss, and keeping it so."""
