"""The job queue: which long operations may act now."""
