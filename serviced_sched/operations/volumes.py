"""The operations that list, adopt and remove volumes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.names import split_key
from serviced_sched.model.storage import FoundVolume, VolumeId, VolumeRecord, VolumeRequest
from serviced_sched.model.units import format_list
from serviced_sched.operations.checks.stored_data import build_data_state
from serviced_sched.operations.hosts import find_host
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.permissions import check_app
from serviced_sched.placement.usage.volumes import StoredVolume
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import is_deleted_by_remove, replaced_by_copy, services_using

REQUEST_LIFETIME = 120.0  # how many seconds a leader has to act on a request
_MAX_VOLUMES_PER_REQUEST = 2000  # keeps a request within one record


class VolumesRequest(CommandRequest, frozen=True):
    """Names the volumes that a command is for."""

    name: str
    app: str | None = None
    host: str | None = None
    slot: int | None = None
    service: str | None = None
    old: bool = False  # only the old and incomplete copies that moves have left


class HostVolume(NamedTuple):
    """One volume on one host, which the store records or a worker has found."""

    host: str
    record: VolumeRecord
    state: api.VolumeState
    cluster: str = ""  # the other cluster that created it


@query("viewer", per_app=True)
def list_volumes(cluster: ClusterView, _request_from_leader: None) -> list[api.VolumeRow]:
    state = build_data_state(cluster.snapshot)
    requests = cluster.snapshot.volume_requests.values()
    requested = {volume: request.action for request in requests for volume in request.volumes}
    rows = []
    for entry in _list_host_volumes(state):
        row, action = volume_row(state, entry), requested.get((entry.host, entry.record.id))
        # The row already shows the effect of a request that the leader has not handled yet.
        if action == "remove":
            row["state"], row["problem"] = "removing", ""
        elif action == "adopt":
            row["adopted"] = False
        rows.append(row)
    return rows


@command("operator", per_app=True)
def remove_volume(cluster: ClusterView, request: VolumesRequest) -> Change[api.VolumesResult]:
    if request.app is not None:
        check_app(cluster.token, request.app)
    state = build_data_state(cluster.snapshot)
    selected = select_volumes(cluster.token, state, request)
    # One command never deletes both the data and its copies.
    selected = [entry for entry in selected if not entry.record.id.move] or selected
    for entry in selected:
        _check_removable(state, entry)
    answer: api.VolumesResult = {"volumes": [volume_row(state, entry) for entry in selected]}
    return (
        Change(answer)
        if request.dry_run
        else _request_from_leader("remove", selected, answer, cluster.now)
    )


@command("admin")
def adopt_volume(cluster: ClusterView, request: VolumesRequest) -> Change[api.VolumesResult]:
    state = build_data_state(cluster.snapshot)
    selected = select_volumes(cluster.token, state, replace(request, host=None))
    for entry in selected:
        check_not_moving(entry)
    copies = [
        each for each in selected if each.record.id.move and request.host in (None, each.host)
    ]
    selected = [entry for entry in selected if not entry.record.id.move]
    if request.old:
        selected = _select_copies(state, request, copies)
    elif copies and not any(request.host in (None, entry.host) for entry in selected):
        raise Blocked(
            f"{copies[0].host} has only an {copies[0].state} copy of {copies[0].record.id}, which "
            "lacks later writes; add --old to go back to it"
        )
    elif request.host:
        selected = _select_on_host(state, selected, find_host(cluster.snapshot, request.host).name)
    else:
        selected = [entry for entry in selected if entry.cluster] or selected
        if len({entry.record.id for entry in selected}) < len(selected):
            hosts = format_list(sorted({entry.host for entry in selected}))
            raise BadInput(f"{request.name} is on {hosts}; choose one with --host")
    return _request_from_leader(
        "adopt", selected, {"volumes": [volume_row(state, k) for k in selected]}, cluster.now
    )


def _request_from_leader(
    action: Literal["adopt", "remove"],
    selected: list[HostVolume],
    answer: api.VolumesResult,
    now: float,
) -> Change[api.VolumesResult]:
    if len(selected) > _MAX_VOLUMES_PER_REQUEST:
        raise BadInput(
            f"that matches {len(selected)} volumes; use --host to handle one host at a time"
        )
    volumes = tuple((entry.host, entry.record.id) for entry in selected)
    events = [
        Event(now, f"volume-{action}", f"{volume} requested", volume.app, host=host)
        for host, volume in volumes
    ]
    return Change(answer, [VolumeRequest(action, volumes, now + REQUEST_LIFETIME)], events)


def select_volumes(token: Token, state: PlanState, request: VolumesRequest) -> list[HostVolume]:
    visible = [
        entry
        for entry in _list_host_volumes(state)
        if token.covers(entry.record.id.app) and request.app in (None, entry.record.id.app)
    ]
    named = [entry for entry in visible if request.name in names_of(entry.record.id)]
    if not named:
        hint = did_you_mean(request.name, {entry.record.id.name for entry in visible})
        raise NotFound(f"no volume named {request.name!r}{hint or '; `volume list` lists them'}")
    selected = [entry for entry in named if _is_selected(entry, request)]
    if not selected:
        what = "old copy there" if request.old else "such host, index or service"
        raise NotFound(f"{request.name} has no {what}; see `volume list`")
    check_unambiguous(request.name, [entry.record.id for entry in selected])
    return selected


def check_unambiguous(name: str, volumes: list[VolumeId]) -> None:
    if len(apps := sorted({volume.app for volume in volumes})) > 1:
        raise BadInput(f"{name} is ambiguous; add --app with {' or '.join(apps)}")
    if len(owners := sorted({volume.service for volume in volumes} - {""})) > 1:
        raise BadInput(f"{name} is ambiguous; add --service with {' or '.join(owners)}")


def names_of(volume: VolumeId) -> tuple[str, str]:
    return volume.name, f"{volume.app}.{volume.name}"


def _is_selected(entry: HostVolume, request: VolumesRequest) -> bool:
    volume = entry.record.id
    return (
        request.host in (None, entry.host)
        and (request.slot is None or (volume.per_instance and volume.slot == request.slot))
        and request.service in (None, volume.service, *_service_names(entry.record))
        and (bool(volume.move) or not request.old)
    )


def _select_copies(
    state: PlanState, request: VolumesRequest, copies: list[HostVolume]
) -> list[HostVolume]:
    """Returns the newest copy of each volume on one host, if its data may be replaced now."""
    usable = [entry for entry in copies if entry.state != "removing"]
    if not usable:
        raise NotFound(f"{request.name} has no old copy there; see `volume list`")
    if len(hosts := sorted({entry.host for entry in usable})) > 1:
        raise BadInput(f"{request.name} has copies on {format_list(hosts)}; choose with --host")
    usable.sort(key=lambda entry: (not entry.record.is_incomplete, entry.record.id.move))
    newest = list({entry.record.id.live: entry for entry in usable}.values())
    newest += _copies_that_moved_with(state, newest)
    for entry in newest:
        for host, record in replaced_by_copy(state.ledger.volumes, entry.host, entry.record.id):
            if entry.record.is_incomplete:
                raise Blocked(
                    f"the copy of {record.id} on {entry.host} is incomplete, and {host} has the "
                    "whole data"
                )
            replaced = HostVolume(host, record, "in use")
            check_not_moving(replaced)
            _check_not_in_use(state, replaced)
    return newest


def _copies_that_moved_with(state: PlanState, chosen: list[HostVolume]) -> list[HostVolume]:
    """Returns the other copies that their users need, as an instance uses one host's data."""
    host, moves = chosen[0].host, {entry.record.id.move for entry in chosen}
    taken = {entry.record.id.live for entry in chosen}
    others = [
        record
        for record in state.ledger.volumes.on_host(host)
        if record.id.move in moves and record.id.live not in taken and not record.remove_by
    ]
    users, found = {user for entry in chosen for user in entry.record.copy_of}, []
    while linked := [record for record in others if users.intersection(record.copy_of)]:
        found += linked
        users.update(user for record in linked for user in record.copy_of)
        others = [record for record in others if record not in linked]
    return [HostVolume(host, record, _volume_state(state, host, record)) for record in found]


def check_not_moving(entry: HostVolume) -> None:
    if transfer := entry.record.transfer:
        raise Blocked(
            f"{entry.record.id} is moving from {transfer.source} to {transfer.target}; wait for "
            f"job {transfer.job}, or cancel it"
        )


def _select_on_host(state: PlanState, selected: list[HostVolume], host: str) -> list[HostVolume]:
    """Returns the volumes to adopt on this host.

    An operator has put the data there, and the instances that use it are to move to it.
    """
    volumes = dict.fromkeys(entry.record.id for entry in selected)
    on_host = {entry.record.id: entry for entry in selected if entry.host == host}
    if on_host:
        volumes = dict.fromkeys(on_host)
    elif len(volumes) > 1:
        raise BadInput("that matches the data of several instances; choose one with --index")
    for volume in volumes:
        if volume not in on_host and volume.kind in ("volume", "docker"):
            raise Blocked(f"{host} has no {volume}; create it there and copy the data into it")
        is_in_use = volume in on_host and on_host[volume].record.users
        if not is_in_use:
            for entry in selected:
                if entry.record.id == volume:
                    _check_not_in_use(state, entry)
    return [on_host.get(v) or HostVolume(host, VolumeRecord(v), "unrecorded") for v in volumes]


def _check_removable(state: PlanState, entry: HostVolume) -> None:
    volume = entry.record.id
    if entry.cluster:
        raise Blocked(
            f"{volume} on {entry.host} belongs to cluster {entry.cluster}; remove it there, "
            "or adopt it first"
        )
    check_not_moving(entry)
    _check_not_in_use(state, entry)
    is_deleted = is_deleted_by_remove(state.ledger.volumes, StoredVolume(entry.host, entry.record))
    if is_deleted and not state.snapshot.hosts[entry.host].reachable:
        raise Blocked(
            f"{entry.host} is unreachable, so {volume} cannot be deleted; start its agent, "
            f"or run `remove-host {entry.host} --force` if it is gone for good"
        )


def _check_not_in_use(state: PlanState, entry: HostVolume) -> None:
    if users := services_using(state, StoredVolume(entry.host, entry.record)):
        raise Blocked(
            f"{entry.record.id} on {entry.host} is in use; "
            f"run `stop {' '.join(users)} --wait` first"
        )


def _list_host_volumes(state: PlanState) -> list[HostVolume]:
    index, found = state.ledger.volumes, []
    for host, record in index.all():
        is_own = record.adopted or record.id.move
        reported = None if is_own else index.reported_locations(record.id).get(host)
        cluster = reported.cluster if reported and not record.external else ""
        found.append(
            HostVolume(
                host, record, "foreign" if cluster else _volume_state(state, host, record), cluster
            )
        )
    places = {(entry.host, entry.record.place) for entry in found}
    for host, volume, reported in _find_reported_volumes(state):
        record = VolumeRecord(volume, exists=True)
        if (host, record.place) not in places:
            found.append(
                HostVolume(
                    host, record, "foreign" if reported.cluster else "unrecorded", reported.cluster
                )
            )
    return sorted(found, key=lambda k: (k.record.id.app, k.record.id.name, k.record.id, k.host))


def _find_reported_volumes(state: PlanState) -> Iterator[tuple[str, VolumeId, FoundVolume]]:
    """Yields each volume that a worker has found, with its host and its id.

    A volume with a custom name is included only if a service mounts it.
    """
    named: dict[str, set[VolumeId]] = {}
    for service in state.snapshot.services.values():
        for mount in (m for m in service.task.volumes if m.name and not m.external):
            if volume := volume_id(service.key, 0, mount):
                named.setdefault(volume.name, set()).add(volume)
    for host, report in sorted(state.snapshot.reports.items()):
        if not report.storage or host not in state.snapshot.hosts:
            continue
        for reported in report.storage.found:
            volumes = [reported.volume_id] if reported.app else sorted(named.get(reported.name, ()))
            yield from ((host, volume, reported) for volume in volumes)


def _volume_state(state: PlanState, host: str, record: VolumeRecord) -> api.VolumeState:
    if record.remove_by:
        return "removing"
    if record.id.move:
        return "old" if record.moved_to else "receiving" if record.transfer else "incomplete"
    if record.transfer and record.transfer.stage != "start":
        return "moving"
    if not record.exists:
        return "new"
    return "in use" if services_using(state, StoredVolume(host, record)) else "unused"


def _service_names(record: VolumeRecord) -> list[str]:
    return sorted({split_key(key)[1] for key, _ in (*record.users, *record.copy_of)})


def volume_row(state: PlanState, entry: HostVolume) -> api.VolumeRow:
    record, volume, index = entry.record, entry.record.id, state.ledger.volumes
    return {
        "app": volume.app,
        "name": volume.name,
        "index": volume.slot if volume.per_instance else None,
        "host": entry.host,
        "kind": _volume_kind(record),
        "state": entry.state,
        "services": _service_names(record) or [name for name in (volume.service,) if name],
        "target": record.target or None,
        "datastore": record.datastore or None,
        "local": index.is_local(record),
        "adopted": record.adopted,
        "cluster": entry.cluster or None,
        "deleted_by_remove": is_deleted_by_remove(index, StoredVolume(entry.host, record)),
        "problem": record.problem,
        "peer": _peer_of(record) or None,
        "move": volume.move or None,
        "location": record.place[2],
    }


def _peer_of(record: VolumeRecord) -> str:
    if not record.transfer or record.transfer.stage == "start":
        return record.moved_to
    return record.transfer.source if record.id.move else record.transfer.target


def _volume_kind(record: VolumeRecord) -> api.VolumeKind:
    if record.target:
        return "image" if record.from_image else "anonymous"
    if record.id.kind == "docker":
        return "external" if record.external else "volume"
    return record.id.kind
