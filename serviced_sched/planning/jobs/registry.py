"""The handler of each kind of job."""

from collections.abc import Collection

from serviced_sched.model.job import Job, JobKind, Obstacle
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.jobs.drain import DrainHandler
from serviced_sched.planning.jobs.handler import JobHandler, UpdateHandler
from serviced_sched.planning.jobs.move_list import (
    MakeRoomHandler,
    MoveListHandler,
    RebalanceHandler,
    ReliefHandler,
)
from serviced_sched.planning.queue.locks import Locks
from serviced_sched.planning.replace.moves import Mover
from serviced_sched.planning.state import PlanState

HANDLERS: dict[JobKind, JobHandler] = {
    "rollout": UpdateHandler(),
    "restart": UpdateHandler(),
    "rollback": UpdateHandler(),
    "drain": DrainHandler(),
    "reschedule": MoveListHandler(),
    "rebalance": RebalanceHandler(),
    "make-room": MakeRoomHandler(),
    "relieve": ReliefHandler(),
}


def locks_of(snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
    return HANDLERS[job.kind].locks(snapshot, job, updating)


def step_jobs(state: PlanState) -> dict[str, list[Obstacle]]:
    """Advances every running job. Returns the obstacles of those that list them, by job id."""
    mover, blocked = Mover(state), {}
    for job in state.jobs.running():
        if (obstacles := HANDLERS[job.kind].step(state, mover, job)) is not None:
            blocked[job.id] = obstacles
    return blocked
