"""The operations that list, adopt and remove volumes."""

from collections import defaultdict
from typing import Literal, NamedTuple

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.names import split_key
from serviced_sched.model.storage import (
    FoundVolume,
    VolumeId,
    VolumeRecord,
    VolumeRequest,
    without_number,
)
from serviced_sched.model.units import format_list
from serviced_sched.operations.checks.stored_data import build_data_state
from serviced_sched.operations.found_volumes import find_reported_volumes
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
    location: str | None = None  # its name on its host


class HostVolume(NamedTuple):
    """One volume on one host, which the store records or a worker has found."""

    host: str
    record: VolumeRecord
    state: api.VolumeState
    cluster: str = ""  # the other cluster that created it

    @property
    def location(self) -> str:
        return self.record.place[2]

    @property
    def is_copy(self) -> bool:
        """Whether a move has left it. The store may have forgotten that move."""
        return bool(self.record.id.move) or self.state == "locked"


@query("viewer", per_app=True)
def list_volumes(cluster: ClusterView, _request_from_leader: None) -> list[api.VolumeRow]:
    state = build_data_state(cluster.snapshot)
    requests = cluster.snapshot.volume_requests.values()
    requested = {place: request.action for request in requests for place in request.places()}
    rows = []
    for entry in _list_host_volumes(state):
        row = volume_row(state, entry)
        action = requested.get((entry.host, entry.record.id, entry.location))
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
    selected = [entry for entry in selected if not entry.is_copy] or selected
    _check_one_place(selected)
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
    if request.location and not request.host:
        raise BadInput("--location needs --host")
    anywhere = replace(request, host=None, location=None, old=False)
    selected = select_volumes(cluster.token, state, anywhere)
    for entry in selected:
        check_not_moving(entry)
    copies = [
        each
        for each in selected
        if each.record.id.move and request.host in (None, each.host)
        if request.location in (None, each.location)
    ]
    known = selected = [entry for entry in selected if not entry.record.id.move]
    if request.old and (copies or not request.host):
        selected = _select_copies(state, request, copies)
    elif copies and (
        request.location or not any(request.host in (None, entry.host) for entry in selected)
    ):
        raise Blocked(
            f"{copies[0].host} has only an {copies[0].state} copy of {copies[0].record.id}, which "
            "lacks later writes; add --old to go back to it"
        )
    elif not selected:
        raise NotFound(f"{request.name} has only old or incomplete copies; see `volume list`")
    elif request.host:
        host = find_host(cluster.snapshot, request.host).name
        selected = _select_on_host(state, request, selected, host)
    else:
        selected = [entry for entry in selected if not entry.is_copy] or selected
        selected = [entry for entry in selected if entry.cluster] or selected
        if len({entry.record.id for entry in selected}) < len(selected):
            hosts = format_list(sorted({entry.host for entry in selected}))
            raise BadInput(f"{request.name} is on {hosts}; choose one with --host")
    if not request.old:
        _check_unlocked(selected, known)
    elif any(_is_listed(each.record.id) and not each.is_copy for each in selected):
        raise NotFound(f"{request.name} has no old copy there; see `volume list`")
    answer: api.VolumesResult = {"volumes": [volume_row(state, entry) for entry in selected]}
    return _request_from_leader("adopt", selected, answer, cluster.now, unlock=request.old)


def _request_from_leader(
    action: Literal["adopt", "remove"],
    selected: list[HostVolume],
    answer: api.VolumesResult,
    now: float,
    *,
    unlock: bool = False,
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
    locations = tuple(entry.location for entry in selected)
    request = VolumeRequest(action, volumes, now + REQUEST_LIFETIME, None, locations, unlock)
    return Change(answer, [request], events)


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
        what = "old copy there" if request.old else "such host, index, service or location"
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
        and request.location in (None, entry.location)
        and (entry.is_copy or not request.old)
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


def _select_on_host(
    state: PlanState, request: VolumesRequest, selected: list[HostVolume], host: str
) -> list[HostVolume]:
    """Returns the volumes to adopt on this host.

    An operator or a forgotten move has put the data there, and its instances are to move to it.
    """
    here = (e for e in selected if e.host == host and request.location in (None, e.location))
    on_host = _one_place_each(request, list(here))
    if not on_host and len({entry.record.id for entry in selected}) > 1:
        raise BadInput("that matches the data of several instances; choose one with --index")
    chosen = on_host or [_unlisted_folder(request, host, selected[0])]
    for new in (entry for entry in chosen if not entry.record.users):
        for entry in selected:
            if entry.record.id == new.record.id:
                _check_not_in_use(state, entry)
    return chosen


def _is_listed(volume: VolumeId) -> bool:
    """Whether workers report that it exists, and whether it is locked."""
    return volume.kind in ("volume", "docker")


def _unlisted_folder(request: VolumesRequest, host: str, elsewhere: HostVolume) -> HostVolume:
    """Workers list only volumes, so the operator is believed about a disk or a path."""
    volume, location = elsewhere.record.id, request.location or elsewhere.location
    if _is_listed(volume):
        what = f"{volume} named {request.location}" if request.location else volume
        raise Blocked(f"{host} has no {what}; create it there and copy the data into it")
    usual = {volume.default_location, elsewhere.location}
    if location not in usual and (volume.kind != "disk" or without_number(location) not in usual):
        raise BadInput(f"{location} is not a name that a move gives to {volume}")
    return HostVolume(host, VolumeRecord(volume).at(location), "unrecorded")


def _one_place_each(request: VolumesRequest, entries: list[HostVolume]) -> list[HostVolume]:
    """Chooses among the names under which one host has each volume."""
    chosen = []
    for volume in dict.fromkeys(entry.record.id for entry in entries):
        places = [entry for entry in entries if entry.record.id == volume]
        chosen += [each for each in places if each.is_copy == request.old] or places
    _check_one_place(chosen)
    return chosen


def _check_one_place(entries: list[HostVolume]) -> None:
    names = defaultdict(list)
    for entry in entries:
        names[entry.host, entry.record.id].append(entry.location)
    for (host, volume), locations in names.items():
        if len(locations) > 1:
            raise BadInput(
                f"{host} has {volume} as {format_list(sorted(locations))}; "
                "choose one with --location"
            )


def _check_unlocked(chosen: list[HostVolume], known: list[HostVolume]) -> None:
    for entry in (each for each in chosen if each.state == "locked"):
        volume = entry.record.id
        others = {each.host for each in known if each.record.id == volume and not each.is_copy}
        where = f"adopt the data on {format_list(sorted(others))}, or " if others else ""
        raise Blocked(
            f"a move has locked {volume} on {entry.host}, so it is an old or incomplete copy, or "
            f"the move was in its last step; {where}add --old --host {entry.host} to use it anyway"
        )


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
    index = state.ledger.volumes
    entries = [_recorded_volume(state, host, record) for host, record in index.all()]
    places = {(entry.host, entry.record.place) for entry in entries}
    for host, record, found in find_reported_volumes(state):
        if (host, record.place) not in places:
            entries.append(_reported_volume(host, record, "unrecorded", found))
    return sorted(entries, key=lambda k: (k.record.id.app, k.record.id.name, k.record.id, k.host))


def _recorded_volume(state: PlanState, host: str, record: VolumeRecord) -> HostVolume:
    is_own = record.id.move or record.external
    found = None if is_own else state.ledger.volumes.reported_at(host, record.place)
    return _reported_volume(host, record, _volume_state(state, host, record), found)


def _reported_volume(
    host: str, record: VolumeRecord, state: api.VolumeState, found: FoundVolume | None
) -> HostVolume:
    """Corrects the state that the store gives a volume by what its worker has found."""
    cluster = found.cluster if found and not record.adopted else ""
    if found and record.is_locked_by(found.lock) and not record.remove_by:
        return HostVolume(host, record, "locked", cluster)
    return HostVolume(host, record, "foreign" if cluster else state, cluster)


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
        "location": entry.location,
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
