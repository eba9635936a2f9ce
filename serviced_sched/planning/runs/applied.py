"""Starts the run of a batch service that has no schedule, and keeps open runs up to date.

Such a service runs once for each new task and for each `restart`. The leader stores the records
that these functions return, and a preview adds them to its snapshot.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, takewhile

from msgspec.structs import replace

from serviced_sched.model.names import parent_key
from serviced_sched.model.run import Run, RunCursor, RunResult, RunStatus, Spans, with_indexes
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.runs.derive import batch_run
from serviced_sched.planning.runs.order import current_runs

HostFinder = Callable[[Service], tuple[str, ...]]


def open_hosts(ledger: Ledger, service: Service) -> tuple[str, ...]:
    """Returns the hosts on which a per-host run that starts now has a task."""
    suitable = ledger.scope(replace(service, instances=PER_HOST)) & ledger.table.in_service
    return tuple(compress(ledger.table.names, suitable.tolist()))


def open_runs(snapshot: Snapshot, runs: Sequence[Service]) -> list[Service]:
    """Returns those that are open and not about to be closed, apart from one-off runs."""
    return [
        each
        for each in runs
        if each.run and not (each.is_one_off or each.run.ending)
        if snapshot.run_status(each).is_open
    ]


def cancelled(service: Service, why: str, result: RunResult = "cancelled") -> Service:
    """Returns the run's record with a request to end it."""
    assert service.run
    return replace(service, run=replace(service.run, ending=result, why=why))


def start_applied_run(
    snapshot: Snapshot,
    service: Service,
    runs: Sequence[Service],
    number: int,
    find_hosts: HostFinder,
    now: float,
) -> list[Service]:
    """Returns the records that start the service's run as `number`, or none if none is due.

    `runs` are the service's live runs.
    """
    if not service.batch or service.schedule or service.state != "running":
        return []
    is_per_host = service.batch.completions == PER_HOST
    run = Run(number, "apply", now, is_exclusive=True, follows_service=True)
    if service.has_applied_run:
        return _cover_new_hosts(snapshot, service, runs, run, find_hosts) if is_per_host else []
    hosts = find_hosts(service) if is_per_host else ()
    if is_per_host and not hosts:
        return []  # It waits for its first host.
    cursor = RunCursor(service.cursor.handled, number, service.restarts, hosts)
    run = replace(run, hosts=hosts, done=_done_as_one_shot(snapshot, service, hosts))
    outdated = (cancelled(each, f"run {number} replaces it") for each in open_runs(snapshot, runs))
    return [*outdated, replace(service, cursor=cursor), batch_run(service, run)]


def revise_open_runs(
    snapshot: Snapshot, service: Service, runs: Sequence[Service]
) -> Iterator[Service]:
    """Yields the open runs with their service's new settings, if their task is still the same.

    So a run that waits for a size or a host that does not exist can be corrected, and a long run's
    parallelism can be changed, without repeating a task.
    """
    for each in open_runs(snapshot, runs):
        assert each.run
        assert each.batch
        if not service.batch or each.run.version == service.version:
            continue
        same_tasks = replace(service.batch, completions=each.batch.completions)
        revised = batch_run(replace(service, batch=same_tasks), each.run)
        if revised.revision == each.revision:
            yield replace(revised, reported_build=each.reported_build)


def with_recovered_cursor(snapshot: Snapshot, service: Service, old: Service | None) -> Service:
    """Returns the applied service, with the run that has already started for the same work.

    Its stored record, `old`, does not know of that run if it comes from a backup that is older than
    the run. `old` is None if the record was unreadable.
    """
    if not service.batch or service.schedule or service.cursor.applied_run:
        return service

    def is_forgotten(run: Run) -> bool:
        is_newer = not old or (run.version > old.version and run.created >= old.state_since)
        return is_newer and run.work == service.work

    runs = (each.run for each in _history(snapshot, service) if each.run.trigger != "one-off")
    latest = takewhile(is_forgotten, sorted(runs, key=lambda run: run.number, reverse=True))
    if not (run := next((each for each in latest if each.trigger == "apply"), None)):
        return service
    # The history does not name every host, so each one that is here now counts as covered.
    hosts = tuple(sorted(snapshot.hosts)) if service.batch.completions == PER_HOST else ()
    cursor = RunCursor(service.cursor.handled, run.number, service.restarts, hosts)
    return replace(service, cursor=cursor)


def with_covered_hosts(snapshot: Snapshot, service: Service, hosts: Sequence[str]) -> Service:
    """Returns a per-host batch service that does not count these hosts as new any more."""
    covered = (snapshot.hosts.keys() & service.cursor.hosts).union(hosts)
    return replace(service, cursor=replace(service.cursor, hosts=tuple(sorted(covered))))


def _history(snapshot: Snapshot, service: Service) -> list[RunStatus]:
    return [each for key, each in snapshot.runs.items() if parent_key(key) == service.key]


def _cover_new_hosts(
    snapshot: Snapshot, service: Service, runs: Sequence[Service], run: Run, find_hosts: HostFinder
) -> list[Service]:
    """As in Swarm, a host that joins later runs the task too."""
    covered = set(service.cursor.hosts)
    new = tuple(host for host in find_hosts(service) if host not in covered)
    if not new or open_runs(snapshot, runs):
        return []
    # Until a run has succeeded, this one's success would release the service's dependents.
    results = {each.result for each in current_runs(service, _history(snapshot, service))}
    if "succeeded" not in results:
        return []
    return [with_covered_hosts(snapshot, service, new), batch_run(service, replace(run, hosts=new))]


def _done_as_one_shot(snapshot: Snapshot, service: Service, hosts: tuple[str, ...]) -> Spans:
    """Returns the tasks that the service's own instances completed, while it was a one-shot.

    The previous release read Swarm's jobs as one-shots, and applying the same file again must not
    repeat their work.
    """
    assert service.batch
    if service.version == 1:
        return ()
    done = [
        each
        for each in snapshot.assignments()
        if each.service == service.key and snapshot.is_completed(each)
        if (each.revision, each.restarts) == (service.revision, service.restarts)
    ]
    if isinstance(total := service.batch.completions, int):
        return with_indexes((), (each.index for each in done if each.index < total))
    return with_indexes((), (hosts.index(each.host) for each in done if each.host in hosts))
