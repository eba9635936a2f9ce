"""Exact placement as an integer program."""
