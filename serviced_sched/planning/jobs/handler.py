"""The base class for what one kind of job locks and does.

To add a kind of job, give it a name and its traits in `model/job.py`, write a subclass of
`JobHandler`, and add that to `HANDLERS` in `registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection

from serviced_sched.model.job import Job, Obstacle
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.queue.locks import Lock, Locks
from serviced_sched.planning.replace.moves import Mover
from serviced_sched.planning.state import PlanState


class JobHandler(ABC):
    """A handler keeps no state, so a new leader can carry on from the job's status."""

    is_urgent = False  # If true, its jobs ignore max-running-jobs and are first to get locks.

    def locks(self, snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
        """Returns what the job must hold to run. `updating` has the services now being updated."""
        hosts = {name for move in job.moves for name in (move.source, move.target) if name}
        return build_locks(snapshot, job, hosts, {move.service for move in job.moves})

    @abstractmethod
    def step(self, state: PlanState, mover: Mover, job: Job) -> list[Obstacle] | None:
        """Takes the next steps of a running job, and closes the job when it ends.

        Returns everything that blocks the job, or None if this kind does not list its obstacles.
        """


class UpdateHandler(JobHandler):
    """Handles rollouts, restarts and rollbacks, which replace one service's instances."""

    def step(self, state: PlanState, mover: Mover, job: Job) -> None:
        """Does nothing, because `reconcile` advances an update in its service's turn."""


def build_locks(
    snapshot: Snapshot, job: Job, hosts: Collection[str], services: Collection[str]
) -> Locks:
    """Returns shared locks on the hosts, services and pools, and one exclusive lock.

    Moves can share a service, because they share its budget. The exclusive lock is on the job's
    own host, or on its own service if it names no host.
    """
    pools = {snapshot.hosts[name].pool for name in {*hosts, job.host} if name in snapshot.hosts}
    if service := snapshot.services.get(job.service):
        pools.add(service.pool)
    return Locks(
        [
            *(Lock("pool", name) for name in pools),
            *(Lock("host", name) for name in hosts),
            *(Lock("service", key) for key in services),
            Lock("host", job.host, True) if job.host else Lock("service", job.service, True),
        ]
    )
