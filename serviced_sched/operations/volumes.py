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
from serviced_sched.operations.operation import (
    Change,
    ClusterView,
    CommandRequest,
    command,
    query,
)
from serviced_sched.operations.permissions import check_app
from serviced_sched.placement.usage.volumes import Stored
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import busy_users, is_deleted_by_remove

_REQUEST_LIFETIME = 120.0  # for a leader to take it up
_MOST_AT_ONCE = 2000  # keeps a request within one record


class VolumesRequest(CommandRequest, frozen=True):
    """Names the volumes that a command is for."""

    name: str
    app: str | None = None
    host: str | None = None
    slot: int | None = None
    service: str | None = None


class Known(NamedTuple):
    host: str
    record: VolumeRecord
    state: api.VolumeState
    cluster: str = ""  # the other cluster that created it


@query("viewer", per_app=True)
def list_volumes(cluster: ClusterView, _request: None) -> list[api.VolumeRow]:
    state = build_data_state(cluster.snapshot)
    requests = cluster.snapshot.volume_requests.values()
    asked = {volume: request.action for request in requests for volume in request.volumes}
    rows = []
    for known in _known(state):
        row, action = _row(state, known), asked.get((known.host, known.record.id))
        # The row shows a request that the leader has not taken up yet.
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
    chosen = _chosen(cluster.token, state, request)
    for known in chosen:
        _check_removable(state, known)
    answer: api.VolumesResult = {"volumes": [_row(state, known) for known in chosen]}
    return Change(answer) if request.dry_run else _request("remove", chosen, answer, cluster.now)


@command("admin")
def adopt_volume(cluster: ClusterView, request: VolumesRequest) -> Change[api.VolumesResult]:
    state = build_data_state(cluster.snapshot)
    chosen = _chosen(cluster.token, state, replace(request, host=None))
    if request.host:
        chosen = _on_host(state, chosen, find_host(cluster.snapshot, request.host).name)
    else:
        chosen = [known for known in chosen if known.cluster] or chosen
        if len({known.record.id for known in chosen}) < len(chosen):
            hosts = format_list(sorted({known.host for known in chosen}))
            raise BadInput(f"{request.name} is on {hosts}; choose one with --host")
    return _request("adopt", chosen, {"volumes": [_row(state, k) for k in chosen]}, cluster.now)


def _request(
    action: Literal["adopt", "remove"], chosen: list[Known], answer: api.VolumesResult, now: float
) -> Change[api.VolumesResult]:
    if len(chosen) > _MOST_AT_ONCE:
        raise BadInput(f"that names {len(chosen)} volumes; take one --host at a time")
    volumes = tuple((known.host, known.record.id) for known in chosen)
    events = [
        Event(now, f"volume-{action}", f"{volume} requested", volume.app, host=host)
        for host, volume in volumes
    ]
    return Change(answer, [VolumeRequest(action, volumes, now + _REQUEST_LIFETIME)], events)


def _chosen(token: Token, state: PlanState, wanted: VolumesRequest) -> list[Known]:
    visible = [
        known
        for known in _known(state)
        if token.covers(known.record.id.app) and wanted.app in (None, known.record.id.app)
    ]
    named = [known for known in visible if wanted.name in _names(known.record.id)]
    if not named:
        hint = did_you_mean(wanted.name, {known.record.id.name for known in visible})
        raise NotFound(f"no volume named {wanted.name!r}{hint or '; `volume list` lists them'}")
    chosen = [known for known in named if _is_selected(known, wanted)]
    if not chosen:
        raise NotFound(f"{wanted.name} has no such host, index or service; see `volume list`")
    volumes = [known.record.id for known in chosen]
    if len(apps := sorted({volume.app for volume in volumes})) > 1:
        raise BadInput(f"{wanted.name} is ambiguous; add --app with {' or '.join(apps)}")
    if len(owners := sorted({volume.service for volume in volumes} - {""})) > 1:
        raise BadInput(f"{wanted.name} is ambiguous; add --service with {' or '.join(owners)}")
    return chosen


def _names(volume: VolumeId) -> tuple[str, str]:
    return volume.name, f"{volume.app}.{volume.name}"


def _is_selected(known: Known, wanted: VolumesRequest) -> bool:
    volume = known.record.id
    return (
        wanted.host in (None, known.host)
        and (wanted.slot is None or (volume.per_instance and volume.slot == wanted.slot))
        and wanted.service in (None, volume.service, *_service_names(known.record))
    )


def _on_host(state: PlanState, chosen: list[Known], host: str) -> list[Known]:
    """An operator has put the data there, and its instances are to follow."""
    volumes = dict.fromkeys(known.record.id for known in chosen)
    there = {known.record.id: known for known in chosen if known.host == host}
    if there:
        volumes = dict.fromkeys(there)
    elif len(volumes) > 1:
        raise BadInput("that names the data of several instances; choose one with --index")
    for volume in volumes:
        if volume not in there and volume.kind in ("volume", "docker"):
            raise Blocked(f"{host} has no {volume}; create it there and copy the data into it")
        is_in_use = volume in there and there[volume].record.users
        for known in (k for k in chosen if k.record.id == volume and not is_in_use):
            _check_idle(state, known)
    return [there.get(v) or Known(host, VolumeRecord(v), "unrecorded") for v in volumes]


def _check_removable(state: PlanState, known: Known) -> None:
    volume = known.record.id
    if known.cluster:
        raise Blocked(
            f"{volume} on {known.host} belongs to cluster {known.cluster}; remove it there, "
            "or adopt it first"
        )
    _check_idle(state, known)
    is_deleted = is_deleted_by_remove(state.ledger.volumes, Stored(known.host, known.record))
    if is_deleted and not state.snapshot.hosts[known.host].reachable:
        raise Blocked(
            f"{known.host} is unreachable, so {volume} cannot be deleted; start its agent, "
            f"or run `remove-host {known.host} --force` if it is gone for good"
        )


def _check_idle(state: PlanState, known: Known) -> None:
    if users := busy_users(state, Stored(known.host, known.record)):
        raise Blocked(
            f"{known.record.id} on {known.host} is in use; "
            f"run `stop {' '.join(users)} --wait` first"
        )


def _known(state: PlanState) -> list[Known]:
    index, found = state.ledger.volumes, []
    for host, record in index.all():
        seen = None if record.adopted else index.found(record.id).get(host)
        cluster = seen.cluster if seen and not record.external else ""
        found.append(
            Known(host, record, "foreign" if cluster else _state(state, host, record), cluster)
        )
    places = {(known.host, known.record.place) for known in found}
    for host, volume, seen in _found(state):
        record = VolumeRecord(volume, exists=True)
        if (host, record.place) not in places:
            found.append(
                Known(host, record, "foreign" if seen.cluster else "unrecorded", seen.cluster)
            )
    return sorted(found, key=lambda k: (k.record.id.app, k.record.id.name, k.record.id, k.host))


def _found(state: PlanState) -> Iterator[tuple[str, VolumeId, FoundVolume]]:
    """Of the volumes that go by their own names, only those that a service mounts."""
    named: dict[str, set[VolumeId]] = {}
    for service in state.snapshot.services.values():
        for mount in (m for m in service.task.volumes if m.name and not m.external):
            if volume := volume_id(service.key, 0, mount):
                named.setdefault(volume.name, set()).add(volume)
    for host, report in sorted(state.snapshot.reports.items()):
        for seen in report.storage.found if report.storage and host in state.snapshot.hosts else ():
            volumes = [seen.volume_id] if seen.app else sorted(named.get(seen.name, ()))
            yield from ((host, volume, seen) for volume in volumes)


def _state(state: PlanState, host: str, record: VolumeRecord) -> api.VolumeState:
    if record.remove_by:
        return "removing"
    if not record.exists:
        return "new"
    return "in use" if busy_users(state, Stored(host, record)) else "unused"


def _service_names(record: VolumeRecord) -> list[str]:
    return sorted({split_key(key)[1] for key, _ in record.users})


def _row(state: PlanState, known: Known) -> api.VolumeRow:
    record, volume, index = known.record, known.record.id, state.ledger.volumes
    return {
        "app": volume.app,
        "name": volume.name,
        "index": volume.slot if volume.per_instance else None,
        "host": known.host,
        "kind": _kind(record),
        "state": known.state,
        "services": _service_names(record) or [name for name in (volume.service,) if name],
        "target": record.target or None,
        "datastore": record.datastore or None,
        "local": index.is_local(record),
        "adopted": record.adopted,
        "cluster": known.cluster or None,
        "deleted_by_remove": is_deleted_by_remove(index, Stored(known.host, record)),
        "problem": record.problem,
    }


def _kind(record: VolumeRecord) -> api.VolumeKind:
    if record.target:
        return "image" if record.from_image else "anonymous"
    if record.id.kind == "docker":
        return "external" if record.external else "volume"
    return record.id.kind
