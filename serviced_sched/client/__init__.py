"""The Python client of the HTTP API."""

from serviced_sched.client.client import Client
from serviced_sched.model.errors import (
    BadInput,
    Blocked,
    Denied,
    Forbidden,
    NotFound,
    SchedulerError,
    Stale,
    Unreachable,
)

__all__ = [
    "BadInput",
    "Blocked",
    "Client",
    "Denied",
    "Forbidden",
    "NotFound",
    "SchedulerError",
    "Stale",
    "Unreachable",
]
