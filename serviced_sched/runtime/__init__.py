"""Running copies on one host: one interface over Docker and plain processes."""
