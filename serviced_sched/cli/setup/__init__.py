"""What `bootstrap`, `join` and `leave` do to a host."""
