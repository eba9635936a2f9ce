"""Runs: the work that ends. `model/run.py` says how a run is stored."""
