"""Makes room for an instance by moving or stopping other instances."""
