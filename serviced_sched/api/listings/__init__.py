"""Filtered, paged rows, at a cost that follows the answer's size."""
