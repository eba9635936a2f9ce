"""Refusals and warnings for definitions, one topic in each module."""
