"""The data that `rebalance --move-data` may move: its groups, its price, and its trial records.

Instances that share local data form a group, which moves as a whole or not at all.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.rebalance.evenness import Evenness, Numbers, size_of
from serviced_sched.analysis.rebalance.score import SlotId, slot_of
from serviced_sched.model.action import Action
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.storage import DiskClaim, VolumeId, VolumeRecord
from serviced_sched.planning.data_moves.groups import (
    DataGroup,
    group_to_move,
    why_group_stays,
    why_not_stop,
)
from serviced_sched.planning.data_moves.targets import leading_rank
from serviced_sched.planning.replace.successors import why_tied
from serviced_sched.planning.slots import is_finished
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import as_old_copy

# Copying this much must lower a pool's score by 1, divided by the number of its hosts. That is
# about what is gained when a quarter of a host's memory and CPU goes from a full to an empty host.
_BYTES_PER_GAIN = 1024**4
MAX_BYTES_TO_EMPTY_HOST = 4 * _BYTES_PER_GAIN  # This is the same rate, for a whole host.
# Unmeasured data counts as this much larger than any other, since large data is slow to measure.
_UNMEASURED_EXCESS = 1024**3
_FIXED_BYTES = 1024**2  # This is added to every copy, so that none is free.
_TRIAL_MOVE = -1  # No real move has this number.


class Group(NamedTuple):
    data: DataGroup  # as it is before the plan
    running: tuple[SlotId, ...]  # The first stands for the group in a search.
    slots: tuple[SlotId, ...]  # This adds the members that have finished their work.
    load: Numbers  # what the running members count as together, with their estimates
    size: int  # the bytes that are known
    volume_bytes: int  # the room that it needs on its target, apart from its disks
    is_measured: bool
    price: float  # the gain in the score that is worth its copy

    def copy_to(self, target: str) -> Action:
        """Returns the action with which the leader would begin the move."""
        return Action("copy", *self.slots[0], target, "", self.data.host, volumes=self.data.volumes)


class DataStep(NamedTuple):
    """What one trial move of a group does to the volume records and to the hosts' free space."""

    records: list[tuple[str, VolumeId, VolumeRecord | None, VolumeRecord | None]]  # before, after
    arrivals: list[tuple[str, int]]  # hosts, each with the bytes that it gains

    def apply(self, state: PlanState) -> None:
        for host, volume, _, after in self.records:
            state.ledger.volumes.set_quietly(host, volume, after)
        for host, size in self.arrivals:
            _take_free_space(state, host, size)

    def undo(self, state: PlanState) -> None:
        for host, volume, before, _ in reversed(self.records):
            state.ledger.volumes.set_quietly(host, volume, before)
        for host, size in self.arrivals:
            _take_free_space(state, host, -size)


def find_groups(
    state: PlanState, candidates: Mapping[SlotId, Assignment], evenness: Evenness
) -> tuple[dict[SlotId, Assignment], dict[SlotId, Group]]:
    """Returns the instances that may move, and the group of each one that has local data.

    The candidates are the instances that nothing but their data might keep in place.
    """
    movable, found, seen = dict[SlotId, Assignment](), list[DataGroup](), set[SlotId]()
    for slot, assignment in candidates.items():
        if slot in seen:
            continue
        if data := group_to_move(state, assignment):
            seen.update(data.users)
            if _may_move(state, data, slot, candidates):
                found.append(data)
                movable |= {slot_of(member): member for member in data.members}
        elif not why_tied(state, assignment):
            movable[slot] = assignment
    sizes = {host: state.snapshot.measured_sizes(host) for host in {data.host for data in found}}
    known = [
        {v: sizes[data.host][v].size for v in data.volumes if v in sizes[data.host]}
        for data in found
    ]
    unmeasured = max((sum(each.values()) for each in known), default=0) + _UNMEASURED_EXCESS
    groups = (
        _describe(state, *each, unmeasured, evenness) for each in zip(found, known, strict=True)
    )
    return movable, {slot: group for group in groups for slot in group.slots}


def find_hosts_too_costly_to_empty(groups: Mapping[SlotId, Group]) -> list[str]:
    sizes = Counter[str]()
    for slot, group in groups.items():
        if slot == group.slots[0]:
            sizes[group.data.host] += group.size
    return sorted(host for host, size in sizes.items() if size > MAX_BYTES_TO_EMPTY_HOST)


def plan_data_step(
    group: Group, now_at: DataGroup, target: str, disks: Mapping[VolumeId, DiskClaim]
) -> DataStep:
    """Moves the data on from where the trial has it, as if it had come straight from its host.

    That host keeps an old copy, so it gains no room.
    """
    home, source, step = group.data.host, now_at.host, DataStep([], [])
    for first, record in zip(group.data.records, now_at.records, strict=True):
        old_copy = as_old_copy(first, _TRIAL_MOVE, target)
        datastore = disks[record.id].datastore if record.id in disks else ""
        step.records.append((source, record.id, record, None))
        step.records.append((target, record.id, None, replace(first, datastore=datastore)))
        if source == home:
            step.records.append((home, old_copy.id, None, old_copy))
        elif target == home:
            step.records.append((home, old_copy.id, old_copy, None))
    changes = (source, -group.volume_bytes), (target, group.volume_bytes)
    step.arrivals.extend(change for change in changes if change[0] != home)
    return step


def _may_move(
    state: PlanState, data: DataGroup, asker: SlotId, candidates: Collection[SlotId]
) -> bool:
    """A move would wait for a running task, and hold up the job. So that group stays too."""
    services = (state.ledger.service(key) for key, _ in data.users)
    return (
        all(service.movable and not service.standby for service in services)
        and all(slot_of(each) in candidates or is_finished(state, each) for each in data.members)
        and not (data.busy or any(record.transfer for record in data.records))
        and not (why_group_stays(state, data, asker) or why_not_stop(state, data))
    )


def _describe(
    state: PlanState,
    data: DataGroup,
    sizes: Mapping[VolumeId, int],
    unmeasured: int,
    evenness: Evenness,
) -> Group:
    ledger = state.ledger
    loads = {
        slot_of(each): size_of(ledger, ledger.service(each.service))
        for each in data.members
        if not is_finished(state, each)
    }
    ranks = {slot: leading_rank(ledger.service(slot[0])) for slot in loads}
    running = tuple(sorted(ranks, key=ranks.__getitem__, reverse=True))
    finished = (slot for slot in map(slot_of, data.members) if slot not in loads)
    is_measured = len(sizes) == len(data.records)
    priced = _FIXED_BYTES + (sum(sizes.values()) if is_measured else unmeasured)
    hosts = evenness.hosts[:, evenness.pool[ledger.table.row[data.host]]].max()
    return Group(
        data,
        running,
        (*running, *finished),
        np.sum(list(loads.values()), axis=0),
        sum(sizes.values()),
        sum(size for volume, size in sizes.items() if volume.kind != "disk"),
        is_measured,
        float(priced / _BYTES_PER_GAIN / hosts),
    )


def _take_free_space(state: PlanState, host: str, size: int) -> None:
    report = state.snapshot.reports[host]
    if report.storage and report.storage.free is not None:
        storage = replace(report.storage, free=report.storage.free - size)
        state.snapshot.reports[host] = replace(report, storage=storage)
