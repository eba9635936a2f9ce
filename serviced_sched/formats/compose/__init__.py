"""Compose files and Swarm stacks, translated to native documents."""
