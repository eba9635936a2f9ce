"""The store of a worker that has joined: a scheduler's gateway, reached over mutual TLS."""
