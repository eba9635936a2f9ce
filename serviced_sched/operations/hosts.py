"""The operations that list, cordon and remove hosts, and that declare a host dead.

`drain` is in `moves.py`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.brake import HostRuling, HostRulings
from serviced_sched.model.errors import Blocked, NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon, Host, Ruling
from serviced_sched.model.job import Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted, format_list
from serviced_sched.operations.builds.artifacts import apps_kept_only_by
from serviced_sched.operations.checks.data_warnings import removed_host_warnings
from serviced_sched.operations.identity.removal import can_be_locked_out, end_access, has_identity
from serviced_sched.operations.listings.query import ListRequest, Page
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.plan import predict_consequences
from serviced_sched.planning.slots import is_finished
from serviced_sched.planning.state import PlanState
from serviced_sched.store import layout
from serviced_sched.store.records import ARTIFACTS


class HostRequest(CommandRequest, frozen=True):
    host: str


class RemoveHostRequest(HostRequest, frozen=True):
    force: bool = False


@query("viewer", per_app=True)
def list_hosts(cluster: ClusterView, request: ListRequest) -> Page[api.HostRow]:
    return cluster.views.hosts(request.selection, request.paging)


@command("operator")
def cordon(cluster: ClusterView, request: HostRequest) -> Change[api.CordonResult]:
    name = request.host
    if find_host(cluster.snapshot, name).cordon:
        return Change({"host": name, "changed": False})
    event = Event(cluster.now, "cordon", "requested", host=name)
    return Change({"host": name, "changed": True}, [Cordon(name, cluster.now)], [event])


@command("operator")
def uncordon(cluster: ClusterView, request: HostRequest) -> Change[api.CordonResult]:
    """Lets the host take new instances again, and cancels its drain.

    Instances that have already moved stay on their new hosts.
    """
    name = request.host
    if not find_host(cluster.snapshot, name).cordon:
        return Change({"host": name, "changed": False})
    job = find_open_drain(cluster.snapshot, name)
    cancelled = [replace(job, cancelled=True)] if job else []
    event = Event(cluster.now, "uncordon", "requested", host=name)
    deletions = [layout.key(layout.CORDONS, name)]
    return Change({"host": name, "changed": True}, cancelled, [event], deletions)


@command("admin", viewer_dry_run=True, slow=True)
def remove_host(cluster: ClusterView, request: RemoveHostRequest) -> Change[api.RemovedHostResult]:
    """Forgets a host. If it has joined, this also ends its access, even if its agent is running."""
    name, after = request.host, cluster.snapshot.fork()
    warnings = end_access(cluster, name).answer + removed_host_warnings(cluster.snapshot, name)
    if record := _make_removal_record(cluster, name, force=request.force):
        host = after.hosts[name]
        since = cluster.now if host.reachable else host.unreachable_since
        after.hosts[name] = replace(host, cordon=record, unreachable_since=since)
        if host.reachable and after.host_assignments[name].assignments:
            warnings.append(f"{name} keeps its containers until `serviced-sched leave` runs there")
    warnings += _check_last_copies(cluster, name, force=request.force)
    report: api.RemovedHostResult = {
        "host": name,
        **predict_consequences(after, cluster.now),
        "warnings": warnings,
    }

    def store(latest: ClusterView) -> Change[api.RemovedHostResult]:
        record = _make_removal_record(latest, name, force=request.force)
        access = end_access(latest, name)
        folders = [layout.HOSTS, layout.STATUS]
        if not record:
            folders.append(layout.CORDONS)
        event = Event(latest.now, "remove-host", "requested", host=name)
        deletions = [layout.key(folder, name) for folder in folders]
        records = [*access.records, record] if record else access.records
        return Change(report, records, [event, *access.events], [*deletions, *access.deletions])

    return Change(report, next_step=store)


@command("operator", viewer_dry_run=True, slow=True)
def declare_dead(cluster: ClusterView, request: HostRequest) -> Change[api.DeadHostResult]:
    name, after = request.host, cluster.snapshot.fork()
    after.hosts[name] = replace(
        after.hosts[_check_unreachable(cluster.snapshot, name)], ruling="dead"
    )
    report: api.DeadHostResult = {"host": name, **predict_consequences(after, cluster.now)}

    def store(latest: ClusterView) -> Change[api.DeadHostResult]:
        rulings = make_rulings(latest.snapshot, [_check_unreachable(latest.snapshot, name)], "dead")
        event = Event(latest.now, "dead", "declared by an operator", host=name)
        return Change(report, [rulings], [event])

    return Change(report, next_step=store)


def find_host(snapshot: Snapshot, name: str) -> Host:
    if name not in snapshot.hosts:
        raise NotFound(f"no host named {name!r}{did_you_mean(name, snapshot.hosts)}")
    return snapshot.hosts[name]


def find_open_drain(snapshot: Snapshot, host: str) -> Job | None:
    drains = (job for job in snapshot.open_jobs() if job.traits.empties_host and not job.cancelled)
    return next((job for job in drains if job.host == host), None)


def make_rulings(snapshot: Snapshot, names: Iterable[str], ruling: Ruling) -> HostRulings:
    """Returns the record with this ruling for these hosts, and the rulings that still apply."""
    rulings = {host.name: host.ruling for host in snapshot.hosts.values() if host.ruling}
    return HostRulings(
        {
            name: HostRuling(each, snapshot.pulse(name))
            for name, each in sorted((rulings | dict.fromkeys(names, ruling)).items())
        }
    )


def _make_removal_record(cluster: ClusterView, name: str, *, force: bool) -> Cordon | None:
    """Returns the record that tells the leader to forget the host's assignments and data.

    Returns None if the host has none. Raises Blocked if the host may not be removed.
    """
    snapshot = cluster.snapshot
    if name not in snapshot.hosts and has_identity(cluster, name):
        return None  # It has never registered, or it is only a scheduler.
    host, document = find_host(snapshot, name), snapshot.host_assignments.get(name)
    if host.reachable and not can_be_locked_out(cluster, name):
        raise Blocked(
            f"{name} is still in the cluster, and would register again; drain it, stop its agent, "
            "and then remove it"
        )
    if not document or document.is_empty:
        return None
    state = PlanState(snapshot)
    volumes = state.ledger.volumes
    users = {user for r in volumes.on_host(name) if volumes.is_local(r) for user in r.users}
    owners = (snapshot.services.get(key) for key, _ in users)
    with_data = sum(1 for service in owners if not (service and service.disposable_data))
    unfinished = sum(not is_finished(state, assignment) for assignment in document.assignments)
    remaining = [counted(unfinished, "instance")] if unfinished else []
    if with_data:
        remaining.append(f"the data of {counted(with_data, 'instance')}")
    if remaining and not force and host.reachable:
        raise Blocked(
            f"{name} has {' and '.join(remaining)}; run `drain {name} --wait` first. Or --force "
            "starts them elsewhere while they still run there, and leaves any data behind"
        )
    if remaining and not force:
        raise Blocked(
            f"{name} has {' and '.join(remaining)}; if it is gone for good, --force starts them "
            "elsewhere, and leaves any data behind"
        )
    completed = tuple(
        assignment.serial
        for assignment in document.assignments
        if snapshot.is_completed(assignment)
    )
    return Cordon(name, cluster.now, removed=True, completed=completed)


def _check_last_copies(cluster: ClusterView, name: str, *, force: bool) -> list[str]:
    """Raises Blocked if built images or sent files would go with the host. Returns warnings."""
    if not cluster.has_store or cluster.agent.is_one_machine:
        return []
    with cluster.cache.current() as cache:
        apps = apps_kept_only_by(name, cache.table(ARTIFACTS).values(), cache.agents)
    if not apps:
        return []
    problem = f"{name} has images or files of {format_list(apps)} that no other live host has"
    if not force:
        raise Blocked(f"{problem}; wait until `images` shows another host, or --force loses them")
    return [f"{problem}; apply each again from its folder"]


def _check_unreachable(snapshot: Snapshot, name: str) -> str:
    if find_host(snapshot, name).reachable:
        raise Blocked(f"{name} is not dead: its agent answers. To empty it, use `drain {name}`")
    return name
