"""Clearing away the copies that have ended, or that their slot has no more use for."""

from itertools import groupby

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.placement.rules.volumes import VolumeRule
from serviced_sched.placement.sharing import common_mounts
from serviced_sched.planning.absence import is_gone
from serviced_sched.planning.rolled_out import version_to_start
from serviced_sched.planning.slots import is_current, slots_of
from serviced_sched.planning.working import WorkingState


def tidy(state: WorkingState, service: Service) -> None:
    """Leave each slot at most one active copy, one successor that can still succeed it, and one
    standby."""
    freed = False
    for _, group in groupby(state.ledger.copies_of(service.key), lambda copy: copy.index):
        copies = list(group)
        if len(copies) == 1 and copies[0].is_active:
            continue
        _tidy_standbys(state, service, copies)
        _tidy_rivals(state, service, copies)
        for copy in (copy for copy in copies if copy.goal == "stop"):
            if is_gone(state, copy):
                state.forget(copy, f"{copy.host} is lost")
            elif state.snapshot.report(copy).phase == "stopped":
                state.forget(copy, "it has stopped")
                freed = True
    for slot in slots_of(state, service).values() if freed else ():
        new = slot.successor
        old = (copy.host for copy in (slot.active, *slot.stopping) if copy)
        if new and new.goal == "follow" and new.host not in old:
            state.set_goal(new, "hold", "inherit", "its predecessor has stopped")


def _tidy_standbys(state: WorkingState, service: Service, copies: list[Copy]) -> None:
    spare = [copy for copy in copies if copy.goal == "standby"]
    occupied = any(copy.is_active or copy.is_successor for copy in copies)
    if occupied and service.standby and service.state in ("running", "paused"):
        spare = spare[:-1]
    for copy in spare:
        state.forget(copy, "it is no longer needed")


def _tidy_rivals(state: WorkingState, service: Service, copies: list[Copy]) -> None:
    """A leader may have fallen between the two writes of a step, leaving two active or none."""
    active = sorted((copy for copy in copies if copy.is_active), key=lambda c: _worth(state, c))
    for duplicate in active[:-1]:
        state.stop(duplicate, "its slot has another copy")
    old = active[-1] if active else None
    wanted = service.state == "running"
    for new in (copy for copy in copies if copy.is_successor):
        runs = new.goal == "overlap"
        if wanted and runs and (not old or (is_gone(state, old) and state.is_expected(new))):
            if old:
                state.forget(old, f"{old.host} is lost")
            state.set_goal(new, "run", "promote", "its predecessor has gone")
        elif not (
            wanted
            and (
                _is_wanted(state, service, new)
                or (not old and _is_last_resort(state, service, copies))
            )
            and _is_within_reach(state, old, new)
            and not _would_leave_data(state, service, new)
        ):
            state.stop(new, "it is no longer needed")
            continue
        wanted = False


def _is_wanted(state: WorkingState, service: Service, new: Copy) -> bool:
    return is_current(new, service) or is_current(new, version_to_start(state, service))


def _is_within_reach(state: WorkingState, old: Copy | None, new: Copy) -> bool:
    """A successor has its host's grace, unless giving it up costs no container.

    With no predecessor it may: the vacancy could preempt others, or restart its whole service.
    """
    if not old or new.goal == "overlap":
        return state.is_expected(new)
    return all(map(state.is_expected if "together" in new.marks else state.in_contact, (old, new)))


def _would_leave_data(state: WorkingState, service: Service, new: Copy) -> bool:
    """Its host may have been chosen before a worker reported that its predecessor has data."""
    volumes = state.ledger.volumes
    if service.disposable_data or not volumes.may_have_data(service):
        return False
    if any(stored.record.exists for stored in volumes.left_behind(service, new.index, new.host)):
        return True
    return bool(new.tried) and _would_split_mount(state, service, new)


def _would_split_mount(state: WorkingState, service: Service, new: Copy) -> bool:
    """It left a broken host with a mount that was its alone, which others may have joined since."""
    ledger, own = state.ledger, (service.key, new.index)
    rule = ledger.rule(VolumeRule)
    known = (ledger.volumes.locations(volume) for _, volume in common_mounts(service))
    users = (user for records in known for record in records.values() for user in record.users)
    if rule.is_one_per_host(service) or all(user == own for user in users):
        return False
    room = rule.room(service)
    return room is not None and not room[ledger.table.row[new.host]]


def _is_last_resort(state: WorkingState, service: Service, copies: list[Copy]) -> bool:
    """Whether an outdated successor with no active predecessor is kept.

    A hold lets no other be placed, and one may yet come while the predecessor stops.
    """
    return service.held or any(
        copy.goal == "stop"
        and not is_gone(state, copy)
        and state.snapshot.report(copy).phase != "stopped"
        for copy in copies
    )


def _worth(state: WorkingState, copy: Copy) -> tuple[bool, bool, bool]:
    return copy.host not in state.lost, state.in_contact(copy), state.snapshot.report(copy).ready
