"""The listings of hosts, services and instances."""
