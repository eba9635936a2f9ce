"""The state that `status` counts a service under, and that the table of services shows."""

from typing import TYPE_CHECKING

from serviced_sched.model.service import RunState

if TYPE_CHECKING:  # The command line imports this module, and the API's types are slow to import.
    from serviced_sched.model.api import CountedServiceState


def derive_service_state(
    state: RunState, *, wanted: int, unhealthy: int, completed: int, has_failed: bool
) -> "CountedServiceState":
    """Returns the service's state, taking its instances into account. The numbers count them.

    A running service is `unhealthy` if any instance fails its health check. Otherwise it is
    `completed` once as many instances have completed as it wants, and at least one has. A batch
    service is `failed` if its run has ended without success.
    """
    if state != "running":
        return state
    if has_failed:
        return "failed"
    if unhealthy:
        return "unhealthy"
    return "completed" if completed >= max(wanted, 1) else "running"
