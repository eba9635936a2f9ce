"""The built-in strategies. They are registered in the same way as third-party strategies."""
