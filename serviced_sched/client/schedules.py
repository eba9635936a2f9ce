"""Schedules."""

from serviced_sched.client.connection import Connection


class ScheduleCalls(Connection):
    pass
