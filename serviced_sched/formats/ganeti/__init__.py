"""The text format of Ganeti's htools."""
