"""The one way to replace a copy.

A successor is assigned and held, which reserves its room and fetches its image. Only then is the
old copy stopped, and only when that is confirmed does the successor run. So an image that is
missing, or room that is lacking, costs no availability. Each step is read from the assignments
and the reports, so a new leader carries on where the last one stopped.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy, Mark
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.planning.dispatch import why_not_start
from serviced_sched.planning.filling import Reasons, find_hosts, why_no_host
from serviced_sched.planning.slots import Slot, is_current
from serviced_sched.planning.working import WorkingState


def advance(
    state: WorkingState, service: Service, slots: Collection[Slot], reasons: Reasons
) -> None:
    """Take the next step of each replacement that is under way."""
    moving = [(slot, slot.successor) for slot in slots if slot.successor]
    if not moving:
        return
    _advance_together(state, service, [pair for pair in moving if "together" in pair[1].marks])
    # Checked again here, since the service may have changed while an image was being fetched.
    down = _index_down(state, service, slots)
    for slot, successor in moving:
        if "together" in successor.marks:
            continue
        if not slot.active:
            if slot.stopping:
                continue
            if why := why_not_start(state, successor.host):
                reasons.add(why, [slot.index])
            else:
                state.set_goal(successor, "run", "promote", "its turn has come")
        elif state.snapshot.report(successor).phase == "prepared":
            if down is None or _serves_nobody(state, slot.active):
                state.set_goal(slot.active, "stop", "retire", "its successor is prepared")
                down = slot.index
            else:
                reasons.add(_after(service, down), [slot.index])


def _advance_together(
    state: WorkingState, service: Service, moving: list[tuple[Slot, Copy]]
) -> None:
    prepared = all(state.snapshot.report(new).phase == "prepared" for _, new in moving)
    for slot, _ in moving:
        if slot.active and prepared:
            state.set_goal(slot.active, "stop", "retire", "all successors are prepared")
    stopping = (copy for copy in state.ledger.copies_of(service.key) if copy.goal == "stop")
    if prepared and not any(map(state.in_contact, stopping)):
        for slot, successor in moving:
            if not slot.stopping:
                state.set_goal(successor, "run", "promote", "all old copies have stopped")


def outdated(state: WorkingState, service: Service, slots: Iterable[Slot]) -> list[Copy]:
    """The copies whose replacement could begin."""
    copies = (slot.active for slot in slots if slot.active and not slot.successor)
    return [copy for copy in copies if not is_current(copy, service) and state.in_contact(copy)]


def begin(state: WorkingState, service: Service, slots: Collection[Slot], reasons: Reasons) -> None:
    """One at a time, except that a copy which serves nobody need not wait its turn."""
    in_flight = _index_down(state, service, slots)
    if in_flight is None:
        in_flight = next((slot.index for slot in slots if slot.successor), None)
    refused: dict[object, str] = {}
    waiting = []
    copies = outdated(state, service, slots)
    for copy in sorted(copies, key=lambda copy: state.snapshot.report(copy).ready):
        if in_flight is not None and not _serves_nobody(state, copy):
            waiting.append(copy.index)
            continue
        alike = copy.host, state.home(service, copy.index), copy.claims
        changed = copy.revision != service.revision
        reason = "its definition changed" if changed else "restart requested"
        if refusal := refused.get(alike) or assign_successor(state, service, copy, reason):
            refused[alike] = refusal
            reasons.add(f"cannot be replaced: {refusal}", [copy.index])
        else:
            in_flight = copy.index
    if in_flight is not None:
        reasons.add(_after(service, in_flight), waiting)


def assign_successor(
    state: WorkingState, service: Service, old: Copy, reason: str, marks: tuple[Mark, ...] = ()
) -> str:
    """On the same host if it still suits. Returns why not, if no host does."""
    only = old.host if service.instances == PER_HOST else state.home(service, old.index)
    asking = state.ledger.for_slot(service, old.index)
    with state.ledger.without([old]):
        choice = find_hosts(state, asking, 1, only or old.host)
        if not choice.hosts and not only:
            choice = find_hosts(state, asking, 1, None)
        if not choice.hosts and only in (None, old.host):
            with state.ledger.staying_on(old.host):
                choice = find_hosts(state, asking, 1, old.host)
        if not choice.hosts and not only and asking.disks and service.disposable_data:
            asking = service  # only now is its data given up
            choice = find_hosts(state, asking, 1, None)
        if not choice.hosts:
            return why_no_host(state, asking, choice, only)
        host = choice.hosts[0]
        if host == old.host:
            new = state.new_copy(asking, old.index, host, "follow", old.why)
        else:
            new = state.new_copy(asking, old.index, host, "hold", choice.reasons[0])
    state.assign(replace(new, marks=marks), "replace", reason, old.host)
    return ""


def _after(service: Service, index: int) -> str:
    return f"to be replaced once {service.name}/{index} is ready"


def _serves_nobody(state: WorkingState, copy: Copy) -> bool:
    """One that is warming up or was just resumed is about to serve, so it does not count."""
    report = state.snapshot.report(copy)
    return report.is_failing or (report.phase in ("assigned", "pulling") and not report.container)


def _index_down(state: WorkingState, service: Service, slots: Iterable[Slot]) -> int | None:
    """A slot that the new version has yet to bring back."""
    for slot in slots:
        if slot.active:
            if is_current(slot.active, service) and _is_unproven(state, slot.active):
                return slot.index
        elif slot.successor or any(map(state.in_contact, slot.stopping)):
            return slot.index
    return None


def _is_unproven(state: WorkingState, copy: Copy) -> bool:
    """By its last word, so that a blip on a bad copy's host does not let the update run on."""
    report = state.snapshot.report(copy)
    if report.phase == "unknown":
        return report.health in ("starting", "unhealthy") or report.next_try is not None
    return not report.ready and copy.host not in state.lost
