"""Decides which hosts belong to the cluster: join tokens, joining, renewal and the CAs."""
