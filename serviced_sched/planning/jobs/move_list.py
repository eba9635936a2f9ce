"""The jobs that make a fixed list of moves."""

from collections.abc import Collection

from serviced_sched.model.job import Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.planning.data_moves.steps import transfer_of_job
from serviced_sched.planning.jobs.handler import JobHandler
from serviced_sched.planning.queue.locks import Lock, Locks
from serviced_sched.planning.replace.budget import (
    has_failed,
    is_overdue,
)
from serviced_sched.planning.replace.moves import Mover
from serviced_sched.planning.state import PlanState


class MoveListHandler(JobHandler):
    """Makes the job's moves in order, and skips those that cannot be made."""

    needs_every_move = False  # If true, the job fails as soon as one move is skipped.

    def describe_move(self, job: Job) -> str:
        return f"{job.kind} requested"

    def step(self, state: PlanState, mover: Mover, job: Job) -> None:
        """Advances the moves. Each waits for earlier ones that share its hosts or its service."""
        status = state.jobs.status(job)
        skipped, done, message = dict(status.skipped), 0, ""
        busy: set[str] = set()
        for position, move in enumerate(job.moves):
            if position in skipped:
                continue
            involved = {f"host {move.source}", f"host {move.target}", move.service}
            if mover.is_moving_data(move.service, move.index):
                busy |= involved
                continue
            old = state.ledger.find_assignment(move.source, move.serial)
            if not old or (old.goal == "stop" and not state.in_contact(old)):
                # An update, a repair or a cancelled move of its data may have replaced it first.
                old = mover.slot(move.service, move.index).active if job.follows_slots else None
                if not old or (old.host != move.source and move.target in ("", old.host)):
                    if old and has_failed(state, old) and (failure := mover.find_failure(old)):
                        skipped[position] = failure.text
                    else:
                        done += mover.is_move_done(move)
                    continue
            if old.goal == "stop":
                pass
            elif new := mover.slot(move.service, move.index).successor:
                if failure := mover.find_failure(new):
                    skipped[position] = failure.text
                else:
                    mover.extend_deadline(new)
            elif not busy & involved and (
                why := mover.begin(job, old, [move.target], self.describe_move(job))
            ):
                since = state.jobs.status(job).progressed or state.now
                # Such a job waits for a host that is in its grace period. Skipping the move would
                # end the job, and so stop the successors that it has begun.
                is_host_in_grace = self.needs_every_move and any(
                    map(state.in_grace, (move.source, move.target))
                )
                is_temporary = why.kind == "paced" or is_host_in_grace
                is_in_time = is_temporary and not is_overdue(state, move.service, since)
                if not (busy or is_in_time or transfer_of_job(state, job)):
                    skipped[position] = why.text
                    continue
                message = message or f"{move.service}/{move.index}: {why.text}"
            busy |= involved
        progressed = state.now if done > status.done else state.jobs.status(job).progressed
        total = len(job.moves)
        state.jobs.revise(
            job, done=done, total=total, skipped=skipped, message=message, progressed=progressed
        )
        if skipped and (self.needs_every_move or done + len(skipped) == total):
            position, text = min(skipped.items())
            first = f"{job.moves[position].service}/{job.moves[position].index}: {text}"
            outcome = f"{counted(len(skipped), 'move')} of {total} not made; {first}"
            state.jobs.close(job, "failed", outcome, state.now)
        elif done == total:
            state.jobs.close(job, "done", "", state.now)


class RebalanceHandler(MoveListHandler):
    def locks(self, snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
        return Locks([Lock("pool", job.pool, True) if job.pool else Lock("cluster", "", True)])

    def step(self, state: PlanState, mover: Mover, job: Job) -> None:
        if not job.needs_plan(state.jobs.status(job)):
            super().step(state, mover, job)


class MakeRoomHandler(MoveListHandler):
    is_urgent = True  # Making room is part of placing an instance, which does not queue.
    needs_every_move = True

    def describe_move(self, job: Job) -> str:
        return f"to make room for {job.service}"


class ReliefHandler(MoveListHandler):
    is_urgent = True  # The kernel will not wait for its turn.

    def locks(self, snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
        """It waits only for updates of its own services, since other jobs may copy data for hours.

        That is safe because all moves share a budget, and each is checked when its turn comes.
        """
        return Locks((Lock("service", move.service) for move in job.moves), in_cluster=False)

    def describe_move(self, job: Job) -> str:
        return f"{job.host} is short of memory"

    def step(self, state: PlanState, mover: Mover, job: Job) -> None:
        host, status = state.snapshot.hosts.get(job.host), state.jobs.status(job)
        has_begun = status.total > 0
        if has_begun or (host and "memory" in host.pressure):
            super().step(state, mover, job)
        else:
            state.jobs.close(job, "superseded", f"{job.host} has enough memory again", state.now)
