"""The cluster score, and moves that lower it."""
