"""Carrying out the jobs that move instances."""

from serviced_sched.model.job import Job, Obstacle
from serviced_sched.model.units import counted
from serviced_sched.planning.moving.budget import has_failed
from serviced_sched.planning.moving.draining import drain
from serviced_sched.planning.moving.mover import Mover
from serviced_sched.planning.working import WorkingState


def carry_out(state: WorkingState) -> dict[str, list[Obstacle]]:
    """Returns what blocks each drain."""
    jobs = [job for job in state.jobs.running() if not job.is_update]
    mover, blocked = Mover(state), {}
    for job in jobs:
        if job.kind == "drain":
            blocked[job.id] = drain(state, mover, job)
        elif not job.needs_plan(state.jobs.status(job)):
            _follow_list(state, mover, job)
    return blocked


def _follow_list(state: WorkingState, mover: Mover, job: Job) -> None:
    """A move waits for the earlier ones that share a host or a service with it."""
    status = state.jobs.status(job)
    skipped, done, message = dict(status.skipped), 0, ""
    busy: set[str] = set()
    for position, move in enumerate(job.moves):
        if position in skipped:
            continue
        old = state.ledger.copy(move.source, move.serial)
        if not old or (old.goal == "stop" and not state.in_contact(old)):
            # An update or a repair may have replaced it first, and somewhere else than was asked.
            old = mover.slot(move.service, move.index).active if job.kind == "reschedule" else None
            if not old or (old.host != move.source and move.target in ("", old.host)):
                if old and has_failed(state, old):
                    skipped[position] = mover.trouble(old)
                else:
                    done += mover.has_arrived(move)
                continue
        involved = {f"host {move.source}", f"host {move.target}", move.service}
        if old.goal == "stop":
            pass
        elif new := mover.slot(move.service, move.index).successor:
            if trouble := mover.trouble(new):
                skipped[position] = trouble
            else:
                mover.excuse_absence(new)
        elif not busy & involved and (hindrance := mover.begin(job, old, [move.target])):
            since = state.jobs.status(job).progressed or state.now
            # One skip ends a make-room job, which would stop the successors that it has begun.
            is_blip = job.kind == "make-room" and any(
                map(state.in_grace, (move.source, move.target))
            )
            passes = hindrance.passes or is_blip
            waits = busy or (passes and not mover.is_overdue(move.service, since))
            if not waits:
                skipped[position] = hindrance.reason
                continue
            message = message or f"{move.service}/{move.index}: {hindrance.reason}"
        busy |= involved
    progressed = state.now if done > status.done else state.jobs.status(job).progressed
    total = len(job.moves)
    state.jobs.revise(
        job, done=done, total=total, skipped=skipped, message=message, progressed=progressed
    )
    if skipped and (job.kind == "make-room" or done + len(skipped) == total):
        position, why = min(skipped.items())
        first = f"{job.moves[position].service}/{job.moves[position].index}: {why}"
        outcome = f"{counted(len(skipped), 'move')} of {total} not made; {first}"
        state.jobs.close(job, "failed", outcome, state.now)
    elif done == total:
        state.jobs.close(job, "done", "", state.now)
