"""Clearing a host for an instance that fits nowhere, and holding it meanwhile."""

from collections.abc import Mapping, Sequence

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.planning.filling import Reasons
from serviced_sched.planning.working import WorkingState


def make_room(
    state: WorkingState, services: Sequence[Service], waiting: Mapping[str, tuple[Waiting, ...]]
) -> dict[str, tuple[Waiting, ...]]:
    """For the services that wait, in the order of placing. Returns the reasons that change."""
    return {}


def advance(state: WorkingState, service: Service, copy: Copy, reasons: Reasons) -> None:
    """For a held copy that is marked `displacing`."""
