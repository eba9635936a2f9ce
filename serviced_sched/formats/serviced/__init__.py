"""Reads serviced's source trees and compiled templates. `read.py` is the entry point."""
