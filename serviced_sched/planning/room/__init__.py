"""Making room for an instance that fits nowhere."""
