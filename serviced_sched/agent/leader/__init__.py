"""The leader loop: it takes the lock, plans, and commits."""
