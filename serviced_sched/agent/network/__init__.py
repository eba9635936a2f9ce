"""A worker's part in the cluster network, and the daemon that keeps it up without the agent."""
