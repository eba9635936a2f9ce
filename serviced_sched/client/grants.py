"""Grants."""

from serviced_sched.client.connection import Connection


class GrantCalls(Connection):
    pass
