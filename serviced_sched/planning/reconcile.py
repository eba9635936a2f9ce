"""Takes one service's next steps towards what its definition asks for.

It first clears away the assignments that have ended or are no longer needed. It then stops,
replaces and places instances.
"""

from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import UNPROVEN_REVISION, Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.feasibility import why_unknown
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.usage.shared_mounts import common_mounts
from serviced_sched.planning import bad_hosts, host_loss, restart_permits, standbys
from serviced_sched.planning.completed import has_unfreed_room
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.host_loss import is_gone
from serviced_sched.planning.place import could_fill, fill_vacancies
from serviced_sched.planning.rate_limits import DispatchLimiter
from serviced_sched.planning.replace import rollout, steps
from serviced_sched.planning.replace.successors import Successor, stop_first_successor
from serviced_sched.planning.runs.progress import is_backing_off, is_over
from serviced_sched.planning.slots import (
    Demand,
    Slot,
    SlotReasons,
    Vacancy,
    compute_demand,
    has_completed,
    is_current,
    slots_of,
)
from serviced_sched.planning.start_order import Gates, level_rank
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import (
    is_paused_for_move,
    try_take_over_data,
    waits_for_data,
    waits_for_renamed_service,
    why_data_is_in_use,
    why_data_is_unavailable,
)

_REST_OF_GANG = Reason("gated", "waiting for the rest of its gang")
_BACKING_OFF = Reason("gated", "it has failed, and waits a moment before its retry")
_GOAL_BY_STATE = {"running": "run", "paused": "pause"}


class ReconcileResult(NamedTuple):
    reasons: SlotReasons
    waiting: tuple[Waiting, ...]  # These are the reasons in their stored form.
    was_due: bool  # This is true if any vacancy had its turn.


class _StuckServices(dict[str, ReconcileResult]):
    """The result for each service that was found to have no room, by key."""


def reconcile(
    state: PlanState,
    gates: Gates,
    dispatch: DispatchLimiter,
    service: Service,
    hold: Reason | None = None,
) -> ReconcileResult:
    """Takes every step that is possible now, and returns why the other slots wait.

    If `hold` is given, no vacancy is filled, and `hold` is shown as the reason.
    """
    result = state.edit_cache.get(_StuckServices).get(service.key)
    if result and not hold and _awaits_only_room(state, gates, service):
        return result
    reasons, was_due, changes = SlotReasons(), False, state.changes
    if state.ledger.unordered_assignments(service.key):
        clean_up_slots(state, service)
        host_loss.renew_leases(state, service)
        host_loss.record_completions(state, service)
        restart_permits.update_supervision(state, service)
        restart_permits.grant_permits(state, gates, service)
    if service.state == "running":
        was_due = _reconcile_running(state, gates, dispatch, service, reasons, hold)
        if service.standby:
            for slot in slots_of(state, service).values():
                if why := standbys.reconcile_standby(state, service, slot):
                    reasons.add(why, [slot.index])
    else:
        # A renamed service takes over its data even if it is not running.
        try_take_over_data(state, service)
        _pause_or_stop(state, gates, service, reasons)
        # Only a paused service still has an update here.
        if job := state.jobs.update_of(service.key):
            state.jobs.revise(job, idle=True)
    result = ReconcileResult(reasons, reasons.waiting(), was_due)
    is_idle = was_due and changes == state.changes and len(reasons.distinct()) == 1
    if is_idle and _awaits_only_room(state, gates, service) and _has_no_room(state, service):
        state.edit_cache.get(_StuckServices)[service.key] = result
    return result


def prepare_vacancies(state: PlanState, gates: Gates, service: Service) -> list[Vacancy]:
    """Takes the steps that come before placement, and returns the vacancies that may be filled."""
    ignored_reasons = SlotReasons()
    clean_up_slots(state, service)
    if service.state != "running":
        _pause_or_stop(state, gates, service, ignored_reasons)
        return []
    slots = slots_of(state, service)
    if service.change_options and any(slot.occupant for slot in slots.values()):
        return []  # Filling a vacancy may restart all instances, which `reconcile` decides.
    gate = try_take_over_data(state, service) or gates.why_not_start(service)
    wanted = compute_demand(state, version_to_start(state, service), slots)
    _stop_surplus(state, service, slots, wanted)
    _resume(state, gates, service, slots, gate, ignored_reasons)
    return _find_due_vacancies(state, gates, service, wanted, gate, ignored_reasons)


def clean_up_slots(state: PlanState, service: Service) -> None:
    """Stops or forgets the assignments that have ended or are not needed.

    Each slot keeps at most one active assignment, one successor that can still replace it, and one
    standby.
    """
    freed = False
    for _, group in groupby(
        state.ledger.assignments_of(service.key), lambda assignment: assignment.index
    ):
        assignments = list(group)
        if len(assignments) == 1 and assignments[0].is_active:
            continue
        _remove_extra_standbys(state, service, assignments)
        _remove_duplicates(state, service, assignments)
        for assignment in (assignment for assignment in assignments if assignment.goal == "stop"):
            if is_paused_for_move(state, assignment):
                continue
            if is_gone(state, assignment):
                state.forget(assignment, f"{assignment.host} is lost")
            elif state.snapshot.report(assignment).phase == "stopped":
                state.forget(assignment, "it has stopped")
                freed = True
    if not freed:
        return
    for slot in slots_of(state, service).values():
        new = slot.successor
        old = (assignment.host for assignment in (slot.active, *slot.stopping) if assignment)
        if new and new.goal == "follow" and new.host not in old:
            state.set_goal(new, "hold", "inherit", "its predecessor has stopped")


def is_stuck(state: PlanState, key: str) -> bool:
    """Whether the service was found to have no room, and nothing has been edited since."""
    return key in state.edit_cache.get(_StuckServices)


def find_due_slots(state: PlanState, service: Service) -> set[int]:
    """Returns the slots that may be filled now. Unlike `prepare_vacancies`, it edits nothing."""
    gates, rank = Gates(state), level_rank(service.start_level)
    levels = state.levels[service.app]
    earlier = [level for level in sorted(levels, key=level_rank) if level_rank(level) < rank]
    keys = [key for level in earlier for key in sorted(levels[level])]
    due: list[Vacancy] = []
    # The earlier levels go first, because their waiting slots hold up the later levels.
    for each in [*map(state.ledger.service, keys), service]:
        due = []
        if each.state == "running":
            gate = why_data_is_in_use(state, each) or gates.why_not_start(each)
            wanted = compute_demand(state, each, slots_of(state, each))
            due = _find_due_vacancies(state, gates, each, wanted, gate, SlotReasons())
    return {vacancy.slot for vacancy in due}


def is_at_rest(state: PlanState, service: Service) -> bool:
    """Whether no report from a worker could call for another step."""
    if service.run:
        return is_over(state, service)
    if service.state == "removed" and state.runs.live(service.key):
        return False
    if (service.completes or service.task.one_shot) and has_unfreed_room(state, service):
        return False
    if state.jobs.update_of(service.key) or waits_for_renamed_service(state, service):
        return False
    goal = _GOAL_BY_STATE.get(service.state)
    is_leased = service.on_disconnect == "stop"
    revision, restarts, supervision = service.revision, service.restarts, service.supervision
    for assignment in state.ledger.unordered_assignments(service.key):
        if assignment.goal != goal:
            if assignment.goal == "standby":
                continue
            return False
        if (is_leased or assignment.lease) and not host_loss.has_current_lease(
            state, service, assignment
        ):
            return False
        if goal == "run" and (
            assignment.revision != revision
            or assignment.restarts != restarts
            or assignment.tried
            or assignment.permit
            or (assignment.supervision is not supervision and assignment.supervision != supervision)
            or (
                assignment.host in state.hosts_needing_leader
                and restart_permits.awaits_leader(service, state.snapshot.report(assignment))
            )
        ):
            return False
    return True


def is_up_to_date(state: PlanState, service: Service) -> bool:
    """Whether `reconcile` would surely do nothing. This quick test is true for most services."""
    assignments = state.ledger.unordered_assignments(service.key)
    return (
        service.state == "running"
        and len(assignments) == service.instances
        and not (service.standby or service.change_options)
        and len({assignment.index for assignment in assignments if assignment.goal == "run"})
        == len(assignments)
        and not (state.lost and any(assignment.host in state.lost for assignment in assignments))
        and is_at_rest(state, service)
    )


def _remove_extra_standbys(
    state: PlanState, service: Service, assignments: list[Assignment]
) -> None:
    spare = [assignment for assignment in assignments if assignment.goal == "standby"]
    occupied = any(assignment.is_active or assignment.is_successor for assignment in assignments)
    if occupied and service.standby and service.state in ("running", "paused"):
        spare = spare[:-1]
    for assignment in spare:
        state.forget(assignment, "it is no longer needed")


def _remove_duplicates(state: PlanState, service: Service, assignments: list[Assignment]) -> None:
    """Leaves a slot with at most one active assignment and one successor.

    A leader may have failed between the two writes of a step, which leaves two active assignments
    or none.
    """
    active = sorted(
        (assignment for assignment in assignments if assignment.is_active),
        key=lambda each: _keep_rank(state, each),
    )
    for duplicate in active[:-1]:
        state.stop(duplicate, "its slot has another container")
    old = active[-1] if active else None
    wanted = service.state == "running"
    for new in (assignment for assignment in assignments if assignment.is_successor):
        runs = new.goal == "overlap"
        if wanted and runs and (not old or (is_gone(state, old) and state.is_expected(new))):
            if old:
                state.forget(old, f"{old.host} is lost")
            state.set_goal(new, "run", "promote", "its predecessor has gone")
        elif not (
            wanted
            and (
                _is_wanted(state, service, new)
                or (not old and _keeps_outdated_successor(state, service, assignments))
            )
            and _is_reachable_enough(state, old, new)
            and not _would_leave_data(state, service, new)
        ):
            state.stop(new, "it is no longer needed")
            continue
        wanted = False


def _is_wanted(state: PlanState, service: Service, new: Assignment) -> bool:
    return is_current(new, service) or is_current(new, version_to_start(state, service))


def _is_reachable_enough(state: PlanState, old: Assignment | None, new: Assignment) -> bool:
    """Whether the hosts involved are reachable enough for the successor to be kept.

    If dropping the successor could cost a container, it is kept through its host's grace period.
    That is also so if it has no predecessor, because the vacancy could preempt other instances, or
    restart its whole service.
    """
    if not old or new.goal == "overlap":
        return state.is_expected(new)
    return all(map(state.is_expected if "together" in new.marks else state.in_contact, (old, new)))


def _would_leave_data(state: PlanState, service: Service, new: Assignment) -> bool:
    """Whether the successor would run away from its slot's data.

    Its host may have been chosen before a worker reported that its predecessor has data.
    """
    volumes = state.ledger.volumes
    if service.disposable_data or not volumes.may_have_data(service) or waits_for_data(state, new):
        return False
    if any(stored.record.exists for stored in volumes.left_behind(service, new.index, new.host)):
        return True
    return bool(new.tried) and _would_split_mount(state, service, new)


def _would_split_mount(state: PlanState, service: Service, new: Assignment) -> bool:
    """Whether a successor that leaves a broken host would leave a shared mount behind.

    It was the mount's only user when it was placed, but other instances may have joined since.
    """
    ledger, instance = state.ledger, (service.key, new.index)
    known = (ledger.volumes.locations(volume) for _, volume in common_mounts(service))
    users = (user for records in known for record in records.values() for user in record.users)
    if ledger.is_one_per_host(service) or all(user == instance for user in users):
        return False
    room = ledger.room(PlacementRequest(service), (r for r in ledger.rules if r.follows_data))
    return not room[ledger.table.row[new.host]]


def _keeps_outdated_successor(
    state: PlanState, service: Service, assignments: list[Assignment]
) -> bool:
    """Whether an outdated successor with no active predecessor is kept.

    It is kept if its service is held, because no other successor could be placed. It is also kept
    while the predecessor stops, because the service may still be held in that time.
    """
    return service.held or any(
        assignment.goal == "stop"
        and not is_gone(state, assignment)
        and state.snapshot.report(assignment).phase != "stopped"
        for assignment in assignments
    )


def _keep_rank(state: PlanState, assignment: Assignment) -> tuple[bool, ...]:
    """Returns a sort key for a slot's active assignments. The highest one is kept."""
    return (
        assignment.host not in state.lost,
        state.in_contact(assignment),
        assignment.revision != UNPROVEN_REVISION,
        state.snapshot.report(assignment).ready,
    )


def _awaits_only_room(state: PlanState, gates: Gates, service: Service) -> bool:
    return not gates.why_not_start(service) and is_at_rest(state, service)


def _has_no_room(state: PlanState, service: Service) -> bool:
    """Whether the service will surely find no room until the next edit, whatever workers report."""
    ledger, pool = state.ledger, state.snapshot.pool(service.pool)
    return not (
        pool.considered_per_cycle
        or pool.placed_per_cycle
        or service.standby
        or ledger.volumes.may_have_data(service)
        or why_unknown(ledger, service)
        or ledger.room(PlacementRequest(service)).any()
    )


def _reconcile_running(
    state: PlanState,
    gates: Gates,
    dispatch: DispatchLimiter,
    service: Service,
    reasons: SlotReasons,
    hold: Reason | None,
) -> bool:
    """Takes the steps for a running service. Returns whether any vacancy had its turn."""
    if service.held:
        _cancel_successors(state, service)
    gate = try_take_over_data(state, service) or gates.why_not_start(service)
    slots, changes = slots_of(state, service), state.changes
    starting = version_to_start(state, service)
    wanted = compute_demand(state, starting, slots)
    option = _find_restart_option(state, starting, slots, wanted, may_start=not (gate or hold))
    _stop_surplus(state, service, slots, wanted)
    if option:
        _replace_all(state, starting, slots, option)
    elif slots:
        _resume(state, gates, service, slots, gate, reasons)
        steps.advance_replacements(state, service, slots_of(state, service).values(), reasons)
        if service.run:
            _explain_lost_tasks(state, slots, reasons)
        elif not gate:
            bad_hosts.retry_on_other_hosts(state, service, slots_of(state, service).values())
    vacancies = _find_due_vacancies(state, gates, service, wanted, gate or hold, reasons)
    before_filling = state.changes
    fill_vacancies(state, dispatch, starting, vacancies, reasons, together=bool(option))
    # Instances of the old version do not count as progress of the update.
    if starting is not service:
        changes += state.changes - before_filling

    job, queued = state.jobs.update_of(service.key), rollout.why_update_waits(state, service)
    if job and not job.traits.undoes_update and not gate:
        gate = gates.why_not_update(service)
    if why := queued or (gate if job else None):
        outdated = steps.find_outdated(state, service, slots_of(state, service).values())
        reasons.add(
            why.with_prefix("to be replaced; "), (assignment.index for assignment in outdated)
        )
    elif job and not option:
        steps.begin_replacements(state, service, slots_of(state, service).values(), reasons)
    if job and not queued:
        rollout.track_progress(state, service, job, acted=state.changes > changes, gated=bool(gate))
    return bool(vacancies)


def _explain_lost_tasks(state: PlanState, slots: dict[int, Slot], reasons: SlotReasons) -> None:
    """A task is still on a lost host only if it must not be started twice."""
    for slot in slots.values() if state.lost else ():
        if slot.active and slot.active.host in state.lost:
            reasons.add(host_loss.why_waiting_for_stop(state, slot.active), [slot.index])


def _cancel_successors(state: PlanState, service: Service) -> None:
    """Cancels the replacements of a held service.

    A successor whose predecessor has been told to stop is kept, or the instance would stay down.
    """
    for slot in slots_of(state, service).values():
        new = slot.successor
        if new and "together" not in new.marks and (slot.active or "displacing" in new.marks):
            state.stop(new, "its service is held")


def _resume(
    state: PlanState,
    gates: Gates,
    service: Service,
    slots: dict[int, Slot],
    gate: Reason | None,
    reasons: SlotReasons,
) -> None:
    active = (slot.active for slot in slots.values() if slot.active)
    paused = [each for each in active if each.goal == "pause" and each.host not in state.lost]
    if paused and gate:
        reasons.add(gate, (assignment.index for assignment in paused))
        gates.expect_start(service)
        return
    for assignment in paused:
        state.set_goal(assignment, "run", "resume", "started")


def _replace_all(state: PlanState, service: Service, slots: dict[int, Slot], why: str) -> None:
    for slot in slots.values():
        if slot.successor and "together" in slot.successor.marks:
            continue
        if slot.active and state.in_contact(slot.active):
            if slot.successor:
                state.stop(slot.successor, why)
            if isinstance(found := stop_first_successor(state, service, slot.active), Successor):
                new = replace(found.assignment, marks=("together",))
                state.assign(new, "replace", why, slot.active.host)


def _find_due_vacancies(
    state: PlanState,
    gates: Gates,
    service: Service,
    wanted: Demand,
    gate: Reason | None,
    reasons: SlotReasons,
) -> list[Vacancy]:
    """Returns the vacancies that may be filled now, and adds a reason for each of the others."""
    due, may_have_data = [], state.ledger.volumes.may_have_data(service)
    for vacancy in wanted.vacancies:
        if blocker := vacancy.blocked_by:
            reasons.add(host_loss.why_waiting_for_stop(state, blocker), [vacancy.slot])
            if state.in_contact(blocker):
                gates.expect_start(service)
        elif gate and not (vacancy.lost and has_completed(state, service, vacancy.lost)):
            reasons.add(gate, [vacancy.slot])
            gates.expect_start(service)
        elif vacancy.not_before and is_backing_off(service, vacancy.not_before, state.now):
            reasons.add(_BACKING_OFF, [vacancy.slot])
        elif may_have_data and (why := why_data_is_unavailable(state, service, vacancy.slot)):
            reasons.add(why, [vacancy.slot])
        else:
            due.append(vacancy)
    if service.gang and len(due) < len(wanted.vacancies):
        reasons.add(_REST_OF_GANG, (vacancy.slot for vacancy in due))
        return []
    return due


def _find_restart_option(
    state: PlanState, service: Service, slots: dict[int, Slot], wanted: Demand, may_start: bool
) -> str | None:
    """Returns the change option that requires all instances to restart now, if any.

    A vacancy counts only if it can be filled now. Otherwise a service that does not quite fit would
    restart for ever.
    """
    if not service.change_options or not may_start:
        return None
    if not any(slot.occupant and slot.occupant.host not in state.lost for slot in slots.values()):
        return None
    if "restartAllOnInstanceZeroDown" in service.change_options:
        zero = [vacancy for vacancy in wanted.vacancies if vacancy.slot == 0]
        return "restartAllOnInstanceZeroDown" if could_fill(state, service, zero) else None
    changed = wanted.surplus or could_fill(state, service, wanted.vacancies)
    return "restartAllOnInstanceChanged" if changed else None


def _stop_surplus(
    state: PlanState, service: Service, slots: dict[int, Slot], wanted: Demand
) -> None:
    per_host = service.instances == PER_HOST
    if per_host and service.held:  # Its surplus is caused by an update, not by scaling down.
        return
    reason = "not needed on this host" if per_host else f"scaled to {service.instances}"
    for slot in wanted.surplus:
        for assignment in filter(None, (slot.standby, slot.successor, slot.active)):
            state.stop(assignment, reason)
        del slots[slot.index]


def _pause_or_stop(state: PlanState, gates: Gates, service: Service, reasons: SlotReasons) -> None:
    """Pauses or stops the instances of a service that is paused, stopped or removed."""
    slots = slots_of(state, service)
    pausing = service.state == "paused"
    if pausing:
        _stop_surplus(state, service, slots, compute_demand(state, service, slots))
    active = (slot.active for slot in slots.values() if slot.active)
    for assignment in (
        each for slot in slots.values() for each in slot.stopping if each.host in state.lost
    ):
        reasons.add(host_loss.why_waiting_for_stop(state, assignment), [assignment.index])
    assignments = [each for each in active if not (pausing and each.goal == "pause")]
    if assignments and (gate := gates.why_not_stop(service)):
        reasons.add(gate, (assignment.index for assignment in assignments))
        return
    for assignment in reversed(assignments):
        if pausing:
            state.set_goal(assignment, "pause", "pause", "paused")
        else:
            state.stop(assignment, service.state)
