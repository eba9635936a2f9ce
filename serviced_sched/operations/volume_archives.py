"""Decides whether a volume may be exported or imported, and on which host, and records that."""

from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model import debug
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Unreachable
from serviced_sched.model.events import Event
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeId, VolumeRecord, VolumeRequest, VolumeToMeasure
from serviced_sched.model.task import RuntimeName, Volume
from serviced_sched.model.transfer import DataSize
from serviced_sched.model.units import format_list
from serviced_sched.operations import volumes
from serviced_sched.operations.checks.stored_data import build_data_state, is_mount_of
from serviced_sched.operations.debug import Admission, ticket_for
from serviced_sched.operations.hosts import find_host
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command
from serviced_sched.operations.permissions import check_app, check_may_open, has_privilege
from serviced_sched.operations.volumes import HostVolume, VolumesRequest
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import with_path

_AT_REST = ("stopped", "completed", "exited")


class ArchiveEntry(CommandRequest, frozen=True, kw_only=True):
    request: debug.Export | debug.Import
    key: str  # random, and new for each session


class ArchiveOutcome(CommandRequest, frozen=True, kw_only=True):
    order: debug.VolumeOrder
    text: str


class _Declaration(NamedTuple):
    service: Service
    mount: Volume
    volume: VolumeId


@command("operator", per_app=True, slow=True)
def open_volume(cluster: ClusterView, entry: ArchiveEntry) -> Change[Admission]:
    """Admits an export or an import. It is slow if it must find a host for a new volume."""
    request = entry.request
    if request.app is not None:
        check_app(cluster.token, request.app)
    planned = _place_if_new(cluster, request) if isinstance(request, debug.Import) else None
    admission = _admit(cluster, entry, planned).answer
    if entry.dry_run:
        return Change(_with_size(cluster, admission))
    return Change(admission, next_step=lambda latest: _admit(latest, entry, planned))


@command("operator", per_app=True)
def record_outcome(cluster: ClusterView, outcome: ArchiveOutcome) -> Change[None]:
    return Change(None, events=[_event(cluster, outcome.order, outcome.text)], is_audited=True)


def _admit(
    cluster: ClusterView, entry: ArchiveEntry, planned: HostVolume | None
) -> Change[Admission]:
    snapshot, request, token = cluster.snapshot, entry.request, cluster.token
    state = build_data_state(snapshot)
    try:
        chosen = _select_one(cluster, state, request)
    except NotFound:
        if not planned:
            raise
        chosen = planned
    record = with_path(state, chosen.record)
    services, mounts = _find_users(snapshot, record)
    check_may_open(token, snapshot, record.id, services)
    _check_usable(chosen)
    _check_at_rest(state, record, request)
    if not (worker := cluster.cache.agents.get(chosen.host)):
        raise Unreachable(f"host {chosen.host} is unreachable")

    runtimes: list[RuntimeName] = [each.task.runtime for each in services if each.task.runtime]
    runtimes.append("docker")
    if has_privilege(token, snapshot, record.id.app, "process"):
        runtimes.append("process")
    paths = tuple(sorted({record.target, *(mount.target for mount in mounts)} - {""}))
    row = dict(volumes.volume_row(state, chosen))
    order = debug.VolumeOrder(
        request,
        debug.Opened(chosen.host, row, paths),
        entry.key,
        record,
        tuple(dict.fromkeys(runtimes)),
        max(mounts, key=lambda mount: mount.size, default=None),
    )
    options = ["--live"] * request.live + ["--old"] * bool(record.id.move)
    records = []
    if isinstance(request, debug.Import):
        options += ["--replace"] * request.replace
        if chosen.state in ("new", "unrecorded"):
            place, expires = (chosen.host, record.id), cluster.now + volumes.REQUEST_LIFETIME
            records.append(VolumeRequest("create", (place,), expires, chosen.record))
    event = _event(cluster, order, "began" + (f", with {' '.join(options)}" if options else ""))
    event = replace(event, ticket=ticket_for(entry.key, chosen.host, worker))
    return Change(Admission(order, worker), records, [event], is_audited=True)


def _event(cluster: ClusterView, order: debug.VolumeOrder, text: str) -> Event:
    volume = order.record.id
    kind = "volume-import" if isinstance(order.request, debug.Import) else "volume-export"
    name = f"{volume}/{volume.slot}" if volume.per_instance else str(volume)
    return Event(cluster.now, kind, f"{name}: {text}", volume.app, host=order.answer.host)


def _select_one(
    cluster: ClusterView, state: PlanState, request: debug.Export | debug.Import
) -> HostVolume:
    old = isinstance(request, debug.Export) and request.old
    wanted = VolumesRequest(
        request.name, request.app, request.host, request.index, request.service, old
    )
    found = volumes.select_volumes(cluster.token, state, wanted)
    selected = [each for each in found if each.record.moved_to or not old]
    if not old:
        selected = [each for each in selected if not each.record.id.move]
    if not selected:
        raise Blocked(
            f"{found[0].host} has only an {'old' if found[0].record.moved_to else 'incomplete'} "
            f"copy of {found[0].record.id}; an old copy can be exported with --old"
        )
    if len({each.record.id.live for each in selected}) > 1:
        raise BadInput("that matches the data of several instances; choose one with --index")
    if len(hosts := sorted({each.host for each in selected})) > 1:
        verb = "has old copies" if old else "is"
        raise BadInput(f"{request.name} {verb} on {format_list(hosts)}; choose one with --host")
    return max(selected, key=lambda each: each.record.id.move)


def _find_users(snapshot: Snapshot, record: VolumeRecord) -> tuple[list[Service], list[Volume]]:
    """Returns the services that have mounted the data or would, and their mounts of it."""
    live = replace(record, id=record.id.live, users=(*record.users, *record.copy_of))
    services, mounts, keys = [], [], {key for key, _ in live.users}
    for _, service in sorted(snapshot.services.items()):
        if service.app == record.id.app:
            own = [mount for mount in service.task.volumes if is_mount_of(service, mount, live)]
            if own or service.key in keys:
                services.append(service)
                mounts += own
    return services, mounts


def _check_usable(chosen: HostVolume) -> None:
    volume = chosen.record.id
    _check_kind(volume)
    if chosen.cluster:
        raise Blocked(f"{volume} belongs to cluster {chosen.cluster}; run `volume adopt` first")
    if chosen.state == "removing":
        raise Blocked(f"{volume} is being removed")
    volumes.check_not_moving(chosen)


def _check_kind(volume: VolumeId) -> None:
    if volume.kind == "bind":
        raise Blocked(f"{volume} is a bind mount; run tar on its host instead")
    if volume.kind == "remote":
        raise Blocked(f"{volume} is network storage; copy its files on its server instead")


def _check_at_rest(
    state: PlanState, record: VolumeRecord, request: debug.Export | debug.Import
) -> None:
    """A paused program still has the old files open, so they must not be replaced."""
    if request.live:
        return
    replaces = isinstance(request, debug.Import) and request.replace
    allowed = _AT_REST if replaces else (*_AT_REST, "paused")
    running = {
        key
        for key, index in record.users
        for each in state.ledger.unordered_assignments(key)
        if each.index == index
        and not each.is_dormant
        and state.snapshot.report(each).phase not in allowed
    }
    if running:
        names = " ".join(sorted(running))
        pause = "" if replaces else f" or `pause {names} --wait`"
        raise Blocked(
            f"{record.id} is in use; run `stop {names} --wait`{pause} first, or add --live"
        )


def _with_size(cluster: ClusterView, admission: Admission) -> Admission:
    """Completes a dry run. A host that does not measure the data in time leaves it unknown."""
    order = admission.order
    assert isinstance(order, debug.VolumeOrder)
    record, host = order.record, order.answer.host
    found = cluster.agent.measure_volumes({host: [VolumeToMeasure(record.id, record.path)]})
    size = next((each.data for each in found.get(host, ())), None if record.exists else DataSize())
    if (
        size
        and size.files
        and isinstance(order.request, debug.Import)
        and not order.request.replace
    ):
        raise Blocked(f"{record.id} holds files; add --replace to delete them")
    return admission._replace(order=replace(order, answer=replace(order.answer, size=size)))


def _place_if_new(cluster: ClusterView, request: debug.Import) -> HostVolume | None:
    """Finds a host for a volume that a service declares, and that no host has yet."""
    try:
        _select_one(cluster, build_data_state(cluster.snapshot), request)
    except NotFound as error:
        if declared := _find_declarations(cluster, request):
            return _place(cluster, request, declared)
        raise NotFound(
            f"{error} (to fill a new volume, first define its service with `apply --no-start`)"
        ) from None
    return None


def _find_declarations(cluster: ClusterView, request: debug.Import) -> list[_Declaration]:
    found = [
        _Declaration(service, mount, volume)
        for _, service in sorted(cluster.snapshot.services.items())
        if cluster.token.covers(service.app) and request.app in (None, service.app)
        if service.state != "removed" and not service.run
        for mount in service.task.volumes
        if (volume := volume_id(service.key, request.index or 0, mount))
        and request.name in volumes.names_of(volume)
        and (volume.per_instance or request.index is None)
    ]
    selected = [each for each in found if request.service in (None, each.service.name)]
    volumes.check_unambiguous(request.name, [each.volume for each in selected])
    return [each for each in found if selected and each.volume == selected[0].volume]


def _place(cluster: ClusterView, request: debug.Import, declared: list[_Declaration]) -> HostVolume:
    """Previews the start of the app, so that the data goes where its services can run."""
    snapshot, volume = cluster.snapshot.fork(), declared[0].volume
    users = {each.service.key: each.service for each in declared}
    check_may_open(cluster.token, snapshot, volume, users.values())
    _check_kind(volume)
    has_several = any(each.instances not in (0, 1, PER_HOST) for each in users.values())
    if volume.per_instance and has_several and request.index is None:
        raise BadInput(f"each instance has its own {volume}; choose one with --index")
    host = find_host(snapshot, request.host).name if request.host else None
    for service in list(snapshot.services.values()):
        if service.key in users:
            snapshot.set_service(_as_started(service, volume.slot, host))
        elif (service.app, service.state, service.launch) == (volume.app, "stopped", "auto"):
            snapshot.set_service(replace(service, state="running"))
    known = build_data_state(cluster.snapshot).ledger.volumes.locations(volume)
    outcome = preview(snapshot, cluster.now).outcome
    placed = [
        HostVolume(name, record, "new")
        for name, document in sorted(outcome.host_assignments.items())
        for record in document.volumes
        if record.id == volume and host in (None, name) and name not in known
    ]
    if len(placed) > 1:
        raise BadInput(f"each host has its own {volume}; choose one with --host")
    if not placed:
        reasons = [each.reason for key in users for each in outcome.waiting.get(key, ())]
        reasons += [f"it is on {name}" for name in sorted(known)]
        where = f"on {host}" if host else "on any host"
        why = reasons[0] if reasons else f"{min(users)} would not run there"
        raise Blocked(f"{volume} cannot be created {where}: {why}")
    return placed[0]


def _as_started(service: Service, index: int, host: str | None) -> Service:
    """Returns the service as one that is placed at once, and has an instance of this index."""
    count = service.instances
    is_allowed = host and (host in service.hosts or not service.hosts)
    return replace(
        service,
        state="running",
        instances=max(count, index + 1) if isinstance(count, int) else count,
        hosts=(host,) if host and is_allowed else service.hosts,
        held=False,
        depends_on=(),
        start_level=1,
        batch=None,
        schedule=None,
    )
