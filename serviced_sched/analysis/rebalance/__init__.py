"""The cluster score, and the search for moves that lower it."""
