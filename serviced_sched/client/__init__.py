"""The Python client of the HTTP API."""

from serviced_sched.client.http import Client
from serviced_sched.model.errors import (
    BadInput,
    Denied,
    NotFound,
    SchedulerError,
    Stale,
    Unreachable,
)

__all__ = ["BadInput", "Client", "Denied", "NotFound", "SchedulerError", "Stale", "Unreachable"]
