"""Finding and recording the exact image that a tag stands for."""
