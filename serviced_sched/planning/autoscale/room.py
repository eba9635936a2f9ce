"""Finds how many more instances of an autoscaled service could be placed.

The count rises only that far. Instances that stayed pending would keep `--wait` from ending, use up
the app's quota, and raise a percentage in `min_available` until no update or drain could go on.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from serviced_sched.model.service import Service
from serviced_sched.planning.autoscale.load import Obstacle
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.place import dry_run
from serviced_sched.planning.preemption.make_room import could_make_room
from serviced_sched.planning.slots import SlotReasons, Vacancy, compute_demand, slots_of
from serviced_sched.planning.state import PlanState

_MOST_TO_MAKE_ROOM_FOR = 8  # in one step, since each takes a search


def limit_to_room(state: PlanState, key: str, added: int) -> tuple[int, Obstacle | None]:
    """Returns how many of the added instances fit, and why if that is not all. It edits nothing.

    Free room is taken first. Once there is none, the pool may allow moves or preemption.
    """
    service = version_to_start(state, state.ledger.service(key))
    assert isinstance(service.instances, int)
    # A gang's new members must fit together, so this counts them one by one.
    larger = replace(service, instances=service.instances + added, gang=False)
    vacancies = compute_demand(state, larger, slots_of(state, larger)).vacancies
    reasons = SlotReasons()
    placed = dry_run(state, larger, vacancies, reasons)
    if len(placed) == len(vacancies):
        return added, None
    fit = max(added - (len(vacancies) - len(placed)), 0)
    if not placed and len(vacancies) == added:  # None of its present instances is waiting.
        fit = _count_after_making_room(state, larger, vacancies)
    if fit == added:
        return added, None
    return fit, Obstacle("no-room", f"no more instances fit: {reasons.distinct()[0].text}")


def _count_after_making_room(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy]
) -> int:
    count = min(len(vacancies), _MOST_TO_MAKE_ROOM_FOR)
    while count and not could_make_room(state, service, vacancies[:count]):
        count //= 2
    return count
