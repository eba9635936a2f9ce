"""The one way to replace a copy.

A successor is assigned and held, which reserves its room and fetches its image. Only then is the
old copy stopped, and only when that is confirmed does the successor run. So an image that is
missing, or room that is lacking, costs no availability. Each step is read from the assignments
and the reports, so a new leader carries on where the last one stopped.
"""

from collections.abc import Iterable

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.planning.filling import Reasons, find_hosts, why_no_host
from serviced_sched.planning.slots import Slot, is_current
from serviced_sched.planning.working import WorkingState


def advance(state: WorkingState, slots: Iterable[Slot]) -> None:
    """Take the next step of each replacement that is under way."""
    for slot in slots:
        if not slot.successor:
            continue
        if slot.active:
            if state.snapshot.report(slot.successor).phase == "prepared":
                state.set_goal(slot.active, "stop", "retire", "its successor is prepared")
        elif not slot.stopping:
            state.set_goal(slot.successor, "run", "promote", "its predecessor has stopped")


def outdated(state: WorkingState, service: Service, slots: Iterable[Slot]) -> list[Copy]:
    """The copies whose replacement could begin."""
    copies = (slot.active for slot in slots if slot.active and not slot.successor)
    return [copy for copy in copies if not is_current(copy, service) and state.in_contact(copy)]


def begin(state: WorkingState, service: Service, copies: list[Copy], reasons: Reasons) -> None:
    """One at a time, except that a copy which serves nobody need not wait its turn."""
    in_flight = _index_in_flight(state, service)
    refused: dict[tuple[str, str | None], str] = {}
    for copy in sorted(copies, key=lambda copy: state.snapshot.report(copy).ready):
        if in_flight is not None and state.snapshot.report(copy).ready:
            reasons.add(f"to be replaced once {service.name}/{in_flight} is ready", [copy.index])
            continue
        only = copy.host if service.instances == PER_HOST else state.home(service, copy.index)
        if refusal := refused.get((copy.host, only)) or _assign_successor(
            state, service, copy, only
        ):
            refused[copy.host, only] = refusal
            reasons.add(f"cannot be replaced: {refusal}", [copy.index])
        else:
            in_flight = copy.index


def _index_in_flight(state: WorkingState, service: Service) -> int | None:
    for copy in filter(state.in_contact, state.ledger.copies_of(service.key)):
        unproven = is_current(copy, service) and not state.snapshot.report(copy).ready
        if unproven or not copy.is_active:
            return copy.index
    return None


def _assign_successor(state: WorkingState, service: Service, old: Copy, only: str | None) -> str:
    """On the same host if it still suits. Returns why not, if no host does."""
    with state.ledger.without([old]):
        choice = find_hosts(state, service, 1, only or old.host)
        if not choice.hosts and not only:
            choice = find_hosts(state, service, 1, None)
        if not choice.hosts:
            return why_no_host(state, service, choice, only)
        host = choice.hosts[0]
        new = state.new_copy(service, old.index, host, "follow" if host == old.host else "hold")
    changed = old.revision != service.revision
    state.assign(new, "its definition changed" if changed else "restart requested", old.host)
    return ""
