"""An update as a job: its progress, its deadline, and the way back."""

from collections import Counter
from collections.abc import Iterator

from serviced_sched.model.assignment import Copy
from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.planning import versions
from serviced_sched.planning.moving.budget import Budget, describe_failure, is_proven
from serviced_sched.planning.moving.successors import for_update
from serviced_sched.planning.slots import demand, is_current, slots_of
from serviced_sched.planning.working import WorkingState


def notice(state: WorkingState, service: Service) -> None:
    """Keep one open job for a service that has copies to update, aimed at what it asks for now."""
    job, previous = state.jobs.update_of(service.key), ""
    if job:
        if service.state in ("stopped", "removed"):
            state.jobs.close(job, "cancelled", f"its service was {service.state}", state.now)
            return
        if (job.revision, job.restarts) == (service.revision, service.restarts):
            return
        previous = job.previous  # as this one never finished, its version is not known to work
        if service.cause and job.revision != service.revision:
            state.jobs.close(job, "failed", versions.describe(service), state.now)
        else:
            state.jobs.close(job, "superseded", f"by version {service.version}", state.now)
    if service.state == "running" and (old := _old_copies(state, service)):
        revisions = Counter(c.revision for c in old if state.snapshot.report(c).ready)
        previous = previous or max(revisions, key=revisions.__getitem__, default=old[0].revision)
        restart = all(copy.revision == service.revision for copy in old)
        job = Job(
            "restart" if restart else "rollout",
            reason="restart requested" if restart else f"to version {service.version}",
            service=service.key,
            revision=service.revision,
            restarts=service.restarts,
            previous=previous,
        )
        state.jobs.submit(job, state.now)


def follow(state: WorkingState, service: Service, job: Job, *, acted: bool, gated: bool) -> None:
    """Say how far it has come. `acted` is whether this step has taken it further."""
    policy, status = service.update_config, state.jobs.status(job)
    slots = [slot for slot in slots_of(state, service).values() if slot.occupant]
    budget = Budget(state, service, slots)
    new = [s.active for s in slots if s.active and is_current(s.active, service)]
    unproven = {copy for copy in new if not is_proven(state, copy, policy.monitor)}
    done, excused = len(new) - len(unproven), set(() if budget.is_halted else budget.failed)
    progressed = state.now if acted or done > status.done else status.progressed or state.now
    state.jobs.revise(job, done=done, total=len(slots), progressed=progressed)
    under_way = unproven - excused or any(slot.successor for slot in slots)
    if not under_way and not _old_copies(state, service):
        note = f"{counted(len(excused), 'instance')} failed, as its policy allows"
        state.jobs.close(job, "done", note if excused else "", state.now)
        return
    trouble = describe_failure(state, service, budget.failed[0]) if budget.is_halted else ""
    idle = state.now - max(progressed, service.state_since) - policy.monitor - policy.delay
    if not trouble and not gated and 0 < policy.deadline <= idle:
        trouble = f"no progress within its deadline of {policy.deadline:g} s"
    state.jobs.revise(job, message=trouble, stalled=bool(trouble))
    if trouble and policy.failure_action == "rollback" and not service.cause:
        earlier = reversed(state.snapshot.versions(service))
        target = next((each for each in earlier if each.revision == job.previous), service)
        if target.revision != service.revision:
            state.rollbacks.append(versions.restored(service, target, state.now, trouble))


def impossible(state: WorkingState, service: Service) -> Iterator[str]:
    """Why its update could never finish: it may have none down, and a copy cannot start first."""
    slots = slots_of(state, service)
    wanted = Budget(state, service, slots.values()).wanted
    if service.state != "running" or not 0 < wanted <= service.minimum_of(wanted):
        return
    surplus = {slot.index for slot in demand(state, service, slots).surplus}
    copies = state.ledger.copies_of(service.key)
    # The successors of an earlier update are about to give their room back.
    with state.ledger.without([c for c in copies if c.index in surplus or not c.is_active]):
        budget = Budget(state, service, slots_of(state, service).values())
        budget.ready = budget.wanted
        old = {copy.host: copy for copy in _old_copies(state, service)}
        found = [(copy, for_update(state, service, copy, budget)) for copy in old.values()]
    yield from (f"{service.name}/{c.index}: {why}" for c, why in found if isinstance(why, str))


def _old_copies(state: WorkingState, service: Service) -> list[Copy]:
    copies = (copy for copy in state.ledger.copies_of(service.key) if copy.is_active)
    return [copy for copy in copies if not is_current(copy, service) and state.in_contact(copy)]
