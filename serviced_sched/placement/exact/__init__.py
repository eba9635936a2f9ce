"""Joint placement of all pending instances, by integer programming."""
