"""The HTTP API that every agent serves."""
