"""What each kind of job locks and does. `handler.py` says how to add a kind."""
