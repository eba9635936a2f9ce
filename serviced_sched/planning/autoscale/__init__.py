"""Decides how many instances an autoscaled service should have."""
