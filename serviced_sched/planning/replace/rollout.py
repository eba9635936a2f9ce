"""Runs an update as a job: tracks its progress and deadline, and rolls it back if it stalls."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.planning import version_history
from serviced_sched.planning.quotas import growth_over_quota
from serviced_sched.planning.replace.budget import Budget, describe_failure, is_stable, policy_of
from serviced_sched.planning.replace.successors import successor_for_update
from serviced_sched.planning.slots import compute_demand, is_current, slots_of
from serviced_sched.planning.state import PlanState


def sync_update_job(state: PlanState, service: Service) -> None:
    """Keeps one open job, for the current definition, while the service has outdated instances."""
    index, jobs = state.jobs, state.jobs.updates_of(service.key)
    is_up = service.state in ("running", "paused")
    matching = (job for job in jobs if is_up and job.aims_at(service))
    # A cancelled update may have been requested again, so an uncancelled job is preferred.
    job = min(matching, key=lambda job: job.cancelled, default=None)
    if not job and service.state == "running" and not index.blocking_update(service):
        assignments = _old_assignments(state, service)
        job = (
            index.submit(build_update_job(state.snapshot, service, assignments, jobs), state.now)
            if assignments
            else None
        )
    for old in (old for old in jobs if old is not job):
        admitted = index.status(old).admitted
        if job and admitted is not None and not job.after and index.status(job).state == "queued":
            # The new job takes the old job's place in the queue.
            index.revise(job, state="waiting", admitted=admitted)
        if old.cancelled:
            index.close(old, "cancelled", "by an operator", state.now)
        elif not is_up:
            index.close(old, "superseded", f"its service was {service.state}", state.now)
        elif service.cause and old.revision != service.revision:
            index.close(old, "failed", version_history.describe_rollback(service), state.now)
        else:
            index.close(old, "superseded", f"by version {service.version}", state.now)


def build_update_job(
    snapshot: Snapshot, service: Service, old: Sequence[Assignment], unfinished: Iterable[Job]
) -> Job:
    """Returns a job that updates the `old` assignments.

    The job's `previous` is the last revision that is known to work. That is never the target of an
    unfinished job, even if its instances are ready.
    """
    ready = Counter(assignment.revision for assignment in old if snapshot.report(assignment).ready)
    serving = max(ready, key=ready.__getitem__, default=old[0].revision)
    is_restart = all(assignment.revision == service.revision for assignment in old)
    return Job(
        "restart" if is_restart else "rollback" if service.restores else "rollout",
        reason="" if is_restart else f"to version {service.restores or service.version}",
        service=service.key,
        revision=service.revision,
        restarts=service.restarts,
        previous=next((job.previous for job in unfinished), serving),
    )


def _cancelled_updates(snapshot: Snapshot, keys: Container[str]) -> dict[str, list[Job]]:
    """Returns the latest update of each of these services, if that update was cancelled."""
    updates = (job for job in snapshot.jobs.values() if job.is_update and job.service in keys)
    latest = {job.service: job for job in sorted(updates, key=lambda job: job.arrival)}
    return {
        key: [job]
        for key, job in latest.items()
        if snapshot.blocks_updates(job) or (job.cancelled and snapshot.status(job).is_open)
    }


def build_update_jobs(snapshot: Snapshot, services: Iterable[Service]) -> list[Job]:
    """Returns the update jobs that an operator's command needs for these services.

    The command submits them itself, so that it sets their priority and a filter can reject it.
    """
    running = (service for service in services if service.state == "running")
    wanted = {service.key: service for service in running if service.key in snapshot.services}
    if not wanted:
        return []
    old, unfinished = defaultdict(list), defaultdict(list)
    for assignment in snapshot.assignments():
        if (
            assignment.service in wanted
            and assignment.is_active
            and not is_current(assignment, wanted[assignment.service])
        ):
            old[assignment.service].append(assignment)
    for job in snapshot.open_jobs():
        if job.is_update and not job.cancelled:
            unfinished[job.service].append(job)
    cancelled = _cancelled_updates(snapshot, old) if old else {}
    return [
        build_update_job(snapshot, service, old[key], unfinished[key] or cancelled.get(key, ()))
        for key, service in wanted.items()
        if key in old and not any(job.aims_at(service) for job in unfinished[key])
    ]


def why_update_waits(state: PlanState, service: Service) -> Reason | None:
    """Returns why the service's update may not go on, or None if it may."""
    if job := state.jobs.update_of(service.key):
        waits = state.jobs.status(job).waits_for
        return Reason("gated", f"{job.kind} {job.id} waits for {waits}") if waits else None
    if job := state.jobs.blocking_update(service):
        ended = state.jobs.status(job).state
        return Reason("gated", f"{job.kind} {job.id} was {ended}; apply again, or roll back")
    return None


def track_progress(
    state: PlanState, service: Service, job: Job, *, acted: bool, gated: bool
) -> None:
    """Records the update's progress. Closes the job when done, or rolls back if it has stalled.

    `acted` says whether this step has taken the update further.
    """
    policy, status = policy_of(state, service), state.jobs.status(job)
    slots = [slot for slot in slots_of(state, service).values() if slot.occupant]
    budget = Budget(state, service, slots)
    new = [s.active for s in slots if s.active and is_current(s.active, service)]
    unstable = {each for each in new if not is_stable(state, each, policy.monitor)}
    done, tolerated = len(new) - len(unstable), set(() if budget.is_halted else budget.failed)
    progressed = state.now if acted or done > status.done else status.progressed or state.now
    # Time spent waiting for an absent host is not the version's fault. The deadline is extended
    # only when half of it has passed, because each extension is a write to the store.
    is_half_spent = state.now - progressed >= policy.deadline / 2 > 0
    if is_half_spent and not status.stalled and _awaits_absent_host(state, service):
        progressed = state.now
    state.jobs.revise(job, done=done, total=len(slots), progressed=progressed)
    under_way = unstable - tolerated or any(slot.successor for slot in slots)
    if not under_way and not _old_assignments(state, service):
        note = f"{counted(len(tolerated), 'instance')} failed, as its policy allows"
        state.jobs.close(job, "done", note if tolerated else "", state.now)
        return
    failure = describe_failure(state, service, budget.failed[0]) if budget.is_halted else ""
    since = max(progressed, service.state_since, state.snapshot.watched_since)
    idle = state.now - since - policy.monitor - policy.delay
    if not failure and not gated and 0 < policy.deadline <= idle:
        failure = f"no progress within its deadline of {policy.deadline:g} s"
    state.jobs.revise(job, message=failure, stalled=bool(failure), idle=gated)
    if failure and (target := automatic_rollback_target(state.snapshot, service, job)):
        target = _with_live_dependencies(state.snapshot, target, service)
        state.rollbacks.append(_build_rollback(state, service, target, failure))


def _with_live_dependencies(snapshot: Snapshot, earlier: Service, current: Service) -> Service:
    """Returns the earlier version, with the current start order if a dependency is gone.

    A version that depends on a service that has since been renamed would wait for ever.
    """
    needed = map(snapshot.services.get, earlier.dependencies)
    if all(each and each.state != "removed" for each in needed):
        return earlier
    order = ("depends_on", "start_only", "restarts_with", "start_level")
    return replace(earlier, **{name: getattr(current, name) for name in order})


def automatic_rollback_target(snapshot: Snapshot, service: Service, job: Job) -> Service | None:
    """Returns the version that the leader rolls back to if this update stalls, if any."""
    rollback_policy = service.rollback_config if job.traits.undoes_update else None
    if (rollback_policy or service.update_config).failure_action != "rollback" or service.cause:
        return None
    target = snapshot.version_with(service, job.previous) or service
    return target if target.revision != service.revision else None


def _build_rollback(state: PlanState, service: Service, target: Service, cause: str) -> Service:
    """Returns the service as it is after the rollback.

    A quota never blocks the rollback of a failing version, but the cause reports any excess.
    """
    restored = version_history.restore_version(service, target, state.now, cause)
    after = state.snapshot.fork_intents()
    after.set_service(restored)
    for app, excess in growth_over_quota(state.snapshot, after):
        cause += f"; the rollback takes app {app} to {excess}"
    return replace(restored, cause=cause)


def why_update_is_impossible(state: PlanState, service: Service) -> Iterator[str]:
    """Yields the reasons why the service's update could never finish.

    That happens if no instance may be down, and a successor cannot start first.
    """
    slots = slots_of(state, service)
    wanted = Budget(state, service, slots.values()).wanted
    if service.state != "running" or not 0 < wanted <= service.min_available_of(wanted):
        return
    surplus = {slot.index for slot in compute_demand(state, service, slots).surplus}
    assignments = state.ledger.assignments_of(service.key)
    # The successors of an earlier update are about to give their room back.
    with state.ledger.trial() as trial:
        trial.remove([each for each in assignments if each.index in surplus or not each.is_active])
        budget = Budget(state, service, slots_of(state, service).values())
        budget.ready = budget.wanted
        old = {assignment.host: assignment for assignment in _old_assignments(state, service)}
        found = [
            (each, successor_for_update(state, service, each, budget)) for each in old.values()
        ]
    yield from (
        f"{service.name}/{each.index}: {why}" for each, why in found if isinstance(why, Reason)
    )


def _awaits_absent_host(state: PlanState, service: Service) -> bool:
    hosts = {each.host for each in state.ledger.assignments_of(service.key)} - state.lost
    return not all(state.snapshot.hosts[host].reachable for host in hosts)


def _old_assignments(state: PlanState, service: Service) -> list[Assignment]:
    assignments = (each for each in state.ledger.assignments_of(service.key) if each.is_active)
    return [
        each for each in assignments if not is_current(each, service) and state.in_contact(each)
    ]
