"""The runtime that runs instances as Docker containers."""
