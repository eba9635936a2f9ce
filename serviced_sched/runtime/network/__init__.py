"""Sets up the cluster network in a host's kernel: tunnels, routes and firewall rules."""
