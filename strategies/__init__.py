"""The built-in strategies, registered as a third party's would be."""
