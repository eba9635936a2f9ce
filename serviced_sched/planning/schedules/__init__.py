"""Schedules: when each is due, and what it then changes."""
