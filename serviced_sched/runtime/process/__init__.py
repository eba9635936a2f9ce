"""Copies as plain processes."""
