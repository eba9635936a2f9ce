"""A worker's part in moving data to another host."""
