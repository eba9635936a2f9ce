"""Reads the text format of Ganeti's htools. `read.py` is the entry point."""
