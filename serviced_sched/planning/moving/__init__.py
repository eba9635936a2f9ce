"""The one way to replace a copy, and the updates, drains and moves that use it."""
