"""Copies of the store."""

from serviced_sched.client.connection import Connection


class BackupCalls(Connection):
    pass
