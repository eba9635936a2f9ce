"""For previews: the rest of an update in one go, where nothing else could affect its course.

Each step of the planner looks at every slot, so stepping through a large update takes quadratic
time. Successors are chosen here just as the planner chooses them; only the waiting is left out.
"""

from collections import deque

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.planning.moving import replacing
from serviced_sched.planning.moving.budget import Budget, serves
from serviced_sched.planning.moving.successors import for_update
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.working import WorkingState


def hurry(state: WorkingState, service: Service, *, alone: bool) -> None:
    """Call it when a batch has just begun. `alone` is whether nothing else is going on."""
    slots = slots_of(state, service).values()
    if not all(s.active and serves(state, s.active) and not s.stopping for s in slots):
        return
    budget = Budget(state, service, slots)
    pairs = [(slot.active, slot.successor) for slot in slots if slot.active and slot.successor]
    if budget.failed or budget.down or any(new.marks for _, new in pairs):
        return
    if not alone and any(new.goal != "follow" for _, new in pairs):
        return
    may_roam = alone and budget.batch == 1 and not service.standby
    rest = deque(replacing.outdated(state, service, slots))
    if not alone and not all(_disturbs_nobody(state, service, old, budget) for old in rest):
        return
    while pairs and (may_roam or all(_takes_its_place(*pair) for pair in pairs)):
        for old, new in pairs:
            state.forget(old, "it has stopped")
            state.set_goal(new, "run", "promote", "it is ready")
        pairs = []
        while rest and len(pairs) < budget.batch:
            old = rest.popleft()
            found = for_update(state, service, old, budget)
            reason = replacing.why_outdated(service, old)
            if isinstance(found, str) or replacing.assign(state, budget, old, found, reason):
                return
            pairs.append((old, found.copy))


def _disturbs_nobody(state: WorkingState, service: Service, old: Copy, budget: Budget) -> bool:
    found = for_update(state, service, old, budget)
    if isinstance(found, str) or found.warning:
        return False
    return found.copy.goal == "follow" and _takes_its_place(old, found.copy)


def _takes_its_place(old: Copy, new: Copy) -> bool:
    return (old.host, old.claims) == (new.host, new.claims)
