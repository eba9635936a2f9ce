"""Finds the data and the instances that must move together, and says why they cannot."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.storage import Instance, VolumeId, VolumeRecord
from serviced_sched.model.task import Volume
from serviced_sched.model.units import format_list
from serviced_sched.placement.pending_reasons import describe_data_host, describe_pin
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.replace.budget import Budget, describe_failure, is_serving
from serviced_sched.planning.replace.steps import why_waiting_for_slot
from serviced_sched.planning.replace.successors import why_data_is_in_doubt, why_tied
from serviced_sched.planning.slots import is_finished, slots_of
from serviced_sched.planning.state import PlanState


class DataGroup(NamedTuple):
    """Local data on one host, with all instances that use it, and all their other data there."""

    host: str
    records: list[VolumeRecord]
    users: list[Instance]  # Some may be stopped, or scaled away.
    members: list[Assignment]  # These move with the data.
    busy: list[Assignment]  # These end by themselves, and the move waits for that.

    @property
    def volumes(self) -> tuple[VolumeId, ...]:
        return tuple(record.id for record in self.records)

    @property
    def idle_users(self) -> list[Instance]:
        moving = {(each.service, each.index) for each in self.members}
        return [user for user in self.users if user not in moving]

    def __str__(self) -> str:
        return describe_volumes(self.records)


def describe_volumes(records: Iterable[VolumeRecord]) -> str:
    return format_list([str(record.id) for record in records])


def find_group(state: PlanState, host: str, users: Iterable[Instance]) -> DataGroup:
    """Returns the group of these instances. It has no record if they have no data on the host."""
    volumes, assigned = state.ledger.volumes, dict[Instance, list[Assignment]]()
    found, records, waiting = set[Instance](), dict[VolumeId, VolumeRecord](), list(users)
    while waiting:
        user = key, index = waiting.pop()
        if user in assigned:
            continue
        in_slot = state.ledger.assignments_in_slot(key, index)
        assigned[user] = [each for each in in_slot if each.host == host and not each.is_dormant]
        service = state.snapshot.services.get(key)
        is_defined = service is not None and service.state != "removed"
        if not (is_defined or assigned[user]):
            continue
        found.add(user)
        stored = (
            volumes.mounted_by(version_of(state, key), index)
            if is_defined
            else volumes.used_by(key, index)
        )
        for holder, record in stored:
            if holder == host and volumes.is_local(record) and record.id not in records:
                records[record.id] = record
                waiting += record.users
    members, busy = list[Assignment](), list[Assignment]()
    for user in sorted(found):
        for each in sorted(assigned[user], key=lambda each: each.serial):
            (busy if _ends_by_itself(state, each) else members).append(each)
    return DataGroup(host, [records[v] for v in sorted(records)], sorted(found), members, busy)


def group_to_move(state: PlanState, old: Assignment) -> DataGroup | None:
    """Returns the instance's group, unless it can leave without data that anyone needs."""
    if not state.ledger.volumes.may_have_data(state.ledger.service(old.service)):
        return None
    group = find_group(state, old.host, [(old.service, old.index)])
    return group if _is_needed(state, group) else None


def idle_groups(state: PlanState, host: str) -> Iterator[DataGroup]:
    """Yields the host's groups that have no running instance, such as a stopped service's."""
    seen = set[VolumeId]()
    for record in state.ledger.volumes.on_host(host):
        if record.exists and record.id not in seen and not record.transfer:
            group = find_group(state, host, record.users)
            seen.update(group.volumes)
            is_idle = all(is_finished(state, each) for each in group.members)
            is_left = is_idle and record.id in group.volumes and _is_needed(state, group)
            if is_left and not any(_runs_elsewhere(state, user) for user in group.idle_users):
                yield group


def _runs_elsewhere(state: PlanState, user: Instance) -> bool:
    """Whether a restore has forgotten that this user's data has left already."""
    return any(why_data_is_in_doubt(state, a) for a in state.ledger.assignments_in_slot(*user))


def version_of(state: PlanState, key: str) -> Service:
    """Returns the version that a new instance of the service would run."""
    return version_to_start(state, state.ledger.service(key))


def mount_of(state: PlanState, record: VolumeRecord) -> Volume | None:
    """Returns how one of the record's users declares it. An image's volume has no such mount."""
    for key, index in record.users:
        for mount in version_of(state, key).task.volumes:
            if volume_id(key, index, mount) == record.id:
                return mount
    return None


def name_of(state: PlanState, user: Instance) -> str:
    return f"{state.ledger.service(user[0]).name}/{user[1]}"


def why_group_stays(state: PlanState, group: DataGroup, asker: Instance) -> Reason | None:
    """Returns why the group cannot leave, even if other hosts have room.

    The reason is worded as that of `asker`, which is one of its users.
    """
    reasons = dict.fromkeys(group.users, None) | dict(_reasons_by_user(state, group))
    if own := reasons.get(asker):
        return own
    for record in group.records:
        if problem := why_record_stays(state, group.host, record):
            return Reason("tied", describe_data_host(group.host, problem))
    for user, why in reasons.items():
        if why:
            return why.with_prefix(
                f"it shares data with {name_of(state, user)}, which cannot move: "
            )
    if not state.snapshot.hosts[group.host].reachable:
        return Reason("unreachable", f"{group.host} does not answer")
    report = state.snapshot.reports.get(group.host)
    if report and report.storage and (problem := report.storage.copy_problem):
        return Reason(
            "tied", describe_data_host(group.host, f"{group.host} cannot send it: {problem}")
        )
    if new := next((record for record in group.records if not record.exists), None):
        is_coming = any(not state.snapshot.report(each).is_failing for each in group.members)
        return Reason("paced" if is_coming else "gated", f"{new.id} has not been created yet")
    return None


def why_not_stop(state: PlanState, group: DataGroup) -> Reason | None:
    """Returns why the members may not all stop now. They cannot take turns, as an update's do."""
    for key, same in groupby(group.members, lambda each: each.service):
        service, members = state.ledger.service(key), list(same)
        if state.jobs.is_updating(key):
            return Reason("gated", f"{service.name} is being updated")
        serving = sum(is_serving(state, m) and not is_finished(state, m) for m in members)
        if not serving:
            continue
        budget = Budget(state, service, slots_of(state, service).values())
        others = sorted({*budget.down, *budget.moving} - {each.index for each in members})
        is_short = budget.ready - serving < budget.minimum
        if others and (len(others) >= budget.batch or (is_short and not budget.failed)):
            return why_waiting_for_slot(state, service, budget, others[0])
        if is_short:
            return Reason(
                "min_available",
                f"{service.name} must keep {budget.minimum} available and has {budget.ready} "
                f"ready, of which {serving} must stop while {group} moves",
            )
    return None


def can_never_stop(state: PlanState, group: DataGroup) -> bool:
    """Whether too few instances would be left even if all the others were ready."""
    counts = Counter(each.service for each in group.members)
    services = ((state.ledger.service(key), count) for key, count in counts.items())
    return any(
        each.instances - count < each.min_available_of(each.instances)
        for each, count in services
        if isinstance(each.instances, int)
    )


def _is_needed(state: PlanState, group: DataGroup) -> bool:
    services = (state.ledger.service(key) for key, _ in group.users)
    return bool(group.records) and not all(service.disposable_data for service in services)


def _ends_by_itself(state: PlanState, assignment: Assignment) -> bool:
    service = state.ledger.service(assignment.service)
    is_working = service.task.one_shot and not is_finished(state, assignment)
    return not assignment.is_active or service.run is not None or is_working


def _reasons_by_user(state: PlanState, group: DataGroup) -> Iterator[tuple[Instance, Reason]]:
    for user in group.idle_users:
        service = state.ledger.service(user[0])
        if service.host == group.host:
            yield user, Reason("tied", describe_pin(group.host))
        elif service.instances == PER_HOST or (
            service.batch and service.batch.completions == PER_HOST
        ):
            yield user, Reason("tied", "its service is per-host")
    for each in group.members:
        service, user = state.ledger.service(each.service), (each.service, each.index)
        if why := why_tied(state, each, with_data=True):
            yield user, why
        elif is_finished(state, each) and state.snapshot.report(each).is_failing:
            failure = describe_failure(state, service, each)
            yield user, Reason("failed", f"a move would repeat its failed work ({failure})")


def why_record_stays(state: PlanState, host: str, record: VolumeRecord) -> str:
    """Returns words that follow "its data is on HOST, but"."""
    volume, mount = record.id, mount_of(state, record)
    if volume.kind == "bind":
        return f"{volume} is a bind mount, and the cluster does not copy a host's own paths"
    if record.external:
        return f"{volume} is external, so the cluster cannot create it on another host"
    if mount and (mount.driver not in ("", "local") or mount.driver_opts):
        return f"{volume} has a driver or options, which decide where it is"
    if record.remove_by:
        return f"{volume} is being removed"
    if volume.kind == "docker" and _apps_using(state, host).get(record.place[2], set()) - {
        volume.app
    }:
        return f"another app also uses {volume}"
    return ""


class _AppsByHost(dict[str, dict[str, set[str]]]):
    """A drain asks about each volume of its host in every step, so the host is read only once."""


def _apps_using(state: PlanState, host: str) -> dict[str, set[str]]:
    """Returns the apps that use each of the host's volumes that has a Docker name of its own."""
    known = state.edit_cache.get(_AppsByHost)
    if host not in known:
        known[host] = {}
        for record in state.ledger.volumes.on_host(host):
            if record.id.kind == "docker" and record.users:
                known[host].setdefault(record.place[2], set()).add(record.id.app)
    return known[host]
