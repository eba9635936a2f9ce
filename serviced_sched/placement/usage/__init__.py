"""What the assignments use, counted one assignment at a time for the ledger."""
