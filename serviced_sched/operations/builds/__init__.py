"""Finds and records the build of an image, which is the exact image that its tag points to."""
