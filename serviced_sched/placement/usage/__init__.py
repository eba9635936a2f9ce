"""Counts what the assignments use. The ledger updates these counts one assignment at a time."""
