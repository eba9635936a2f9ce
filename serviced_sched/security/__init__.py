"""TLS, the keys that encrypt secrets, and token hashing."""
