"""Checks that reject definitions or warn about them. Each module covers one topic."""
