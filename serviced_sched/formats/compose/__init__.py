"""Translates Compose files and Swarm stacks to native documents. `read.py` is the entry point."""
