"""The job queue, which decides which long operations may run now."""
