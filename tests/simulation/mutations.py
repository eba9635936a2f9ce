"""Safeguards taken out of the product, each with the invariant that must then be violated."""

from serviced_sched.agent.lease import Lease
from serviced_sched.api import operations
from serviced_sched.planning import absence, avoiding
from serviced_sched.store.attendance import Attendance
from serviced_sched.store.election import Term


def _unfenced(term, writes):
    term._store.commit(writes)


def _one_by_one(*arguments, commits=operations.commits):
    writes = (write for batch in commits(*arguments) for write in batch)
    return [[write] for write in sorted(writes, key=lambda each: "revisions/" not in each.key)]


def _blame_at_once(state, service, old, budget, move=avoiding._move):
    avoiding._blame(state, old.host, old)
    return move(state, service, old, budget)


def _never(state, copy):
    """It stands in by its code, since several modules import the function by name."""
    return False


# What to replace with what, and the invariant.
MUTATIONS = {
    "no fence": (Term, "commit", _unfenced, "a deposed leader changes nothing"),
    "no lease": (Lease, "has_lapsed", lambda *_: False, "`stop` never overlaps"),
    "no brake": (absence, "brakes", lambda _: {}, "the brake holds"),
    "no fresh grace": (Attendance, "interrupt", lambda _: None, "a full grace"),
    "wait as replace": (
        absence.may_still_run,
        "__code__",
        _never.__code__,
        "`wait` never overlaps",
    ),
    "blame unproved": (avoiding, "_move", _blame_at_once, "no host is blamed for an image"),
    "piecemeal applies": (operations, "commits", _one_by_one, "applies are whole"),
}
