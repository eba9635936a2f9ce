"""Secrets."""

from serviced_sched.client.connection import Connection


class SecretCalls(Connection):
    pass
