"""Copies as Docker containers."""
