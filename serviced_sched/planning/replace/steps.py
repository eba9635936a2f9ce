"""The steps by which a successor replaces its predecessor.

A successor that may overlap runs at once, and the old instance is stopped when the successor has
been ready for long enough. Any other successor is first held, which reserves its room and fetches
its image. Then the old instance is stopped, and the successor runs once that is confirmed. In both
cases, a missing image or a lack of room costs no availability. Each step is worked out from the
assignments and the reports, so a new leader can carry on.
"""

from collections.abc import Collection, Iterable

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.host_loss import why_waiting_for_stop
from serviced_sched.planning.preemption import reservations
from serviced_sched.planning.rate_limits import why_not_start
from serviced_sched.planning.replace.budget import (
    Budget,
    is_out_of_service,
    is_stable,
    policy_of,
    stops_first_for_data,
)
from serviced_sched.planning.replace.successors import Successor, may_overlap, successor_for_update
from serviced_sched.planning.slots import Slot, SlotReasons, is_current
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import waits_for_data


def advance_replacements(
    state: PlanState, service: Service, slots: Collection[Slot], reasons: SlotReasons
) -> None:
    """Takes the next step of each replacement that is under way."""
    moving = [(slot, slot.successor) for slot in slots if slot.successor]
    if not moving:
        return
    _advance_together(state, service, [pair for pair in moving if "together" in pair[1].marks])
    # The budget is checked again, since the service may have changed during an image pull.
    budget, updating = Budget(state, service, slots), state.jobs.is_updating(service.key)
    for slot, new in moving:
        old = slot.active
        if "together" in new.marks:
            continue
        if waits_for_data(state, new):
            reasons.add(Reason("gated", f"its data is being copied to {new.host}"), [slot.index])
        elif not old:
            if not slot.stopping:
                _start(state, service, new, reasons)
            elif slot.stopping[0].host in state.lost:
                reasons.add(why_waiting_for_stop(state, slot.stopping[0]), [slot.index])
        elif not (_is_to_move(state, old) or (updating and not is_current(old, service))):
            state.stop(new, "its job was cancelled")
        elif new.goal == "overlap" and stops_first_for_data(state, service):
            state.stop(new, "its predecessor has data, and so must stop first")
        elif new.goal == "overlap":
            if state.in_contact(new) and is_stable(state, new, policy_of(state, service).monitor):
                state.set_goal(old, "stop", "retire", "its successor is ready")
                state.set_goal(new, "run", "promote", "it is ready")
        elif state.snapshot.report(new).phase == "prepared":
            _stop_predecessor(state, service, budget, old, new, reasons)


def _is_to_move(state: PlanState, old: Assignment) -> bool:
    """Whether a running job wants this assignment moved.

    A reschedule applies to the slot, whichever assignment it has by now.
    """
    moves = (move for job in state.jobs.running() if job.follows_slots for move in job.moves)
    slot = old.service, old.index
    return state.jobs.wants_moved(old) or any((m.service, m.index) == slot for m in moves)


def _start(state: PlanState, service: Service, new: Assignment, reasons: SlotReasons) -> None:
    if not state.in_contact(new):
        reasons.add(Reason("gated", f"waiting for {new.host}, which does not answer"), [new.index])
    elif why := why_not_start(state, new.host):
        reasons.add(why, [new.index])
    elif "displacing" in new.marks:
        reservations.start_if_it_fits(state, service, new, reasons)
    else:
        state.set_goal(new, "run", "promote", "its turn has come")


def _stop_predecessor(
    state: PlanState,
    service: Service,
    budget: Budget,
    old: Assignment,
    new: Assignment,
    reasons: SlotReasons,
) -> None:
    """Stops the predecessor of a prepared successor, if the budget allows that."""
    is_free_to_stop = is_out_of_service(state, old)
    if budget.is_halted and not is_free_to_stop and not is_current(old, service):
        reasons.add(
            why_waiting_for_slot(state, service, budget, budget.failed[0].index), [old.index]
        )
    elif is_free_to_stop or (len(budget.down) < budget.batch and budget.may_stop(old)):
        state.set_goal(old, "stop", "retire", "its successor is prepared")
        budget.record_stop(old)
    elif budget.down:
        reasons.add(why_waiting_for_slot(state, service, budget, budget.down[0]), [old.index])
    elif may_overlap(state, service):
        state.forget(new, "it must start first, to keep the minimum available")
    else:
        text = f"to be replaced once more than {budget.minimum} are ready"
        reasons.add(Reason("min_available", text), [old.index])


def _advance_together(
    state: PlanState, service: Service, moving: list[tuple[Slot, Assignment]]
) -> None:
    """Advances the successors that all start at once, after every old instance has stopped."""
    prepared = all(state.snapshot.report(new).phase == "prepared" for _, new in moving)
    for slot, _ in moving:
        if slot.active and prepared:
            state.set_goal(slot.active, "stop", "retire", "all successors are prepared")
    stopping = (each for each in state.ledger.assignments_of(service.key) if each.goal == "stop")
    if prepared and not any(map(state.in_contact, stopping)):
        for slot, successor in moving:
            # A slot that is still active here has only just been told to stop.
            if not (slot.stopping or slot.active):
                state.set_goal(successor, "run", "promote", "all old containers have stopped")


def find_outdated(state: PlanState, service: Service, slots: Iterable[Slot]) -> list[Assignment]:
    """Returns the outdated assignments whose replacement could begin."""
    assignments = (slot.active for slot in slots if slot.active and not slot.successor)
    return [
        each for each in assignments if not is_current(each, service) and state.in_contact(each)
    ]


def begin_replacements(
    state: PlanState, service: Service, slots: Collection[Slot], reasons: SlotReasons
) -> None:
    """Begins to replace outdated instances, one batch at a time.

    An instance that is out of service does not wait for its turn.
    """
    budget = Budget(state, service, slots)
    refused: dict[object, Reason] = {}
    waiting: list[int] = []
    blocking_index = None
    assignments = find_outdated(state, service, slots)
    is_stalled = version_to_start(state, service) is not service
    for assignment in sorted(
        assignments, key=lambda assignment: state.snapshot.report(assignment).ready
    ):
        if blocking_index is None:
            blocking_index = (
                budget.failed[0].index if budget.is_halted else budget.find_blocking_slot()
            )
        # In a stalled update, an instance that is still starting has the old version on purpose.
        skips_queue = (
            state.snapshot.report(assignment).is_failing
            if is_stalled
            else is_out_of_service(state, assignment)
        )
        if blocking_index is not None and not skips_queue:
            waiting.append(assignment.index)
            continue
        cache_key = assignment.host, state.tied_host(service, assignment.index), assignment.claims
        found = refused.get(cache_key) or successor_for_update(state, service, assignment, budget)
        if isinstance(found, Reason):
            refused[cache_key] = found
            reasons.add(found.with_prefix("cannot be replaced: "), [assignment.index])
        elif why := assign_successor(
            state, budget, assignment, found, why_outdated(service, assignment)
        ):
            reasons.add(why, [assignment.index])
    if blocking_index is not None:
        reasons.add(why_waiting_for_slot(state, service, budget, blocking_index), waiting)


def why_outdated(service: Service, assignment: Assignment) -> str:
    return (
        "its definition changed" if assignment.revision != service.revision else "restart requested"
    )


def assign_successor(
    state: PlanState, budget: Budget, old: Assignment, found: Successor, reason: str, job: str = ""
) -> Reason | None:
    """Assigns the successor, or returns why it has to wait."""
    if found.assignment.goal == "overlap" and (why := why_not_start(state, found.assignment.host)):
        return why
    notes = {"job": job, "warning": found.warning, "waivers": found.waivers}
    state.assign(found.assignment, "replace", reason, old.host, **notes)
    budget.moving.append(old.index)
    return None


def why_waiting_for_slot(state: PlanState, service: Service, budget: Budget, index: int) -> Reason:
    """Returns the reason for a slot that must wait until the slot `index` is ready."""
    policy = policy_of(state, service)
    wait = policy.monitor + policy.delay
    condition = f"has been ready for {wait:g} s" if wait else "is ready"
    text = f"to be replaced once {service.name}/{index} {condition}"
    is_stuck = any(assignment.index == index for assignment in budget.failed)
    return Reason("failed" if is_stuck else "paced", text)
