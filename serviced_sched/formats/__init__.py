"""Reads and writes definition files. `load.py` is the entry point for reading."""
