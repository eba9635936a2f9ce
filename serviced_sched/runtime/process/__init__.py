"""The runtime that runs instances as plain processes."""
