"""Replacing an instance, for an update, a drain or a move."""
