"""A package, so that its tests share one browser and end it before any other test runs."""
