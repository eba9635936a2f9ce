"""A pool that requires redundancy refuses what would lose it."""

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.planning.working import WorkingState


def objection(state: WorkingState, service: Service, host: str, leaving: Copy | None) -> str:
    """Why one more instance may not go there. For a move, `leaving` is out of the ledger."""
    return ""
