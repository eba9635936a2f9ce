"""Measured use: each worker samples its instances, and other agents collect the samples from it."""
