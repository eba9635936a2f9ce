"""A scheduler's gateway, which is the only way to the store for workers that have joined."""
