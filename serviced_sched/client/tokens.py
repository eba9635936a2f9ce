"""Tokens."""

from serviced_sched.client.connection import Connection


class TokenCalls(Connection):
    pass
