"""Making room for an instance by moving or stopping others."""
