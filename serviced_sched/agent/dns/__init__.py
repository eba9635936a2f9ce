"""DNS for hosts that are not on the cluster network."""
