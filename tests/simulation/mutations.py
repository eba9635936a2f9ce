"""Safeguards taken out of the product, each with the invariant that must then be violated."""

from typing import NamedTuple

from serviced_sched.agent.working.lease import Lease
from serviced_sched.api import committing
from serviced_sched.model.assignment import Suspicion
from serviced_sched.planning import absence, avoiding
from serviced_sched.store.attendance import Attendance
from serviced_sched.store.election import Term


class Mutation(NamedTuple):
    replacement: tuple  # as for `setattr`
    faults: list[str]  # that show it soon
    invariant: str


def _unfenced(term, writes):
    term._store.commit(writes)


def _one_by_one(*arguments, commits=committing.commits):
    writes = (write for batch in commits(*arguments) for write in batch)
    return [[write] for write in sorted(writes, key=lambda each: "revisions/" not in each.key)]


def _blame_at_once(state, service, slots):
    for copy in state.ledger.copies_of(service.key):
        if avoiding.will_not_start(state.snapshot.report(copy)):
            state.suspect(copy.host, Suspicion(service.key, state.now, 1, state.now + 60))


def _never(state, copy):
    """It stands in by its code, since several modules import the function by name."""
    return False


MUTATIONS = {
    "no fence": Mutation(
        (Term, "commit", _unfenced),
        ["pause in a call", "late write"],
        "a deposed leader changes nothing",
    ),
    "no lease": Mutation(
        (Lease, "has_lapsed", lambda *_: False), ["partition"], "`stop` never overlaps"
    ),
    "no brake": Mutation((absence, "brakes", lambda _: {}), ["mass partition"], "the brake holds"),
    "no fresh grace": Mutation(
        (Attendance, "interrupt", lambda _: None), ["partition", "outage"], "a full grace"
    ),
    "wait as replace": Mutation(
        (absence.may_still_run, "__code__", _never.__code__), ["partition"], "`wait` never overlaps"
    ),
    "blame unproved": Mutation(
        (avoiding, "try_elsewhere", _blame_at_once), ["bad image"], "no host is blamed for an image"
    ),
    "piecemeal applies": Mutation((committing, "commits", _one_by_one), [], "applies are whole"),
}
