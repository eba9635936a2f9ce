"""Rejects hard placement rules with a misspelt name, which would match every host or none."""

from collections.abc import Iterable
from itertools import islice

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.edits import Edit
from serviced_sched.placement.facts import Inventory
from serviced_sched.placement.unknown_names import find_unknown_names, uses_names

_MAX_PROBLEMS = 100  # because each suggestion is slow to find


def check_spelling(after: Snapshot, edits: Iterable[Edit]) -> None:
    """Raises BadInput if an edit adds an unknown name that is close to a known one."""
    inventory = Inventory(after)
    problems = (problem for edit in edits for problem in _find_misspellings(inventory, edit))
    if found := list(islice(problems, _MAX_PROBLEMS)):
        raise BadInput(*found)


def _find_misspellings(inventory: Inventory, edit: Edit) -> list[Problem]:
    old, new = edit.before, edit.after
    is_changed = edit.outcome in ("created", "changed")
    if not (is_changed and isinstance(new, Service) and uses_names(new)):
        return []
    if new.restores:  # A rollback is never blocked.
        return []
    unknown = find_unknown_names(inventory, new)
    misspelt = {each.name: each for each in unknown if each.is_hard and each.closest}
    if misspelt and isinstance(old, Service) and edit.outcome == "changed":
        # A name in a stored rule may have left the cluster since. That must not block a change.
        for each in find_unknown_names(inventory, old):
            if each.is_hard:
                misspelt.pop(each.name, None)
    return [
        Problem(
            f"service {new.name}: {each} If {name} is right, add `allow_unknown: [{name}]`",
            service=new.key,
        )
        for name, each in misspelt.items()
    ]
