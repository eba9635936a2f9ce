"""Applies a pool's optional limits on how fast instances are placed and started."""

from collections import Counter
from collections.abc import Mapping

from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.planning.state import PlanState

NEXT_CYCLE = Reason("deferred", "waiting for a later cycle, by its pool's dispatch limits")


class DispatchLimiter:
    """Limits how many slots are considered and placed in each cycle.

    A slot that was tried and did not fit is skipped until all the others have had a turn.
    """

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._considered: Counter[str] = Counter()  # Both counters are by pool.
        self._placed: Counter[str] = Counter()
        self._skipped: dict[str, tuple[Service, dict[int, Reason]]] = {}
        self._has_untried = False  # Some slots have not had their turn yet.
        self._has_stale_refusals = False  # Something was placed after a slot was refused.

    @property
    def has_deferred_work(self) -> bool:
        """Whether this cycle has left work that the next will take up."""
        return self._has_untried or self._has_stale_refusals

    def begin_cycle(self) -> None:
        if not self._has_untried:
            self._skipped.clear()
            self._has_stale_refusals = False
        self._has_untried = False
        self._considered.clear()
        self._placed.clear()

    def skipped_slots(self, service: Service) -> Mapping[int, Reason]:
        """Returns the service's slots that are skipped for now, each with why it did not fit.

        A service whose definition has changed gets a new turn.
        """
        tried, reasons = self._skipped.get(service.key, (service, {}))
        return reasons if tried is service else {}

    def allowance(self, service: Service, wanted: int) -> int:
        """Returns how many of the wanted slots may be tried in this cycle.

        A gang that is larger than a limit gets a cycle to itself.
        """
        pool, allowed = self._state.snapshot.pool(service.pool), wanted
        limits = (
            (pool.considered_per_cycle, self._considered),
            (pool.placed_per_cycle, self._placed),
        )
        for limit, used in limits:
            if limit and not (service.gang and not used[pool.name]):
                allowed = min(allowed, max(0, limit - used[pool.name]))
        return 0 if service.gang and allowed < wanted else allowed

    def record_turn(
        self,
        service: Service,
        considered: int,
        placed: int,
        refused: Mapping[int, Reason],
        left: int,
    ) -> None:
        """Counts a service's turn against the limits. `left` is how many slots were not tried."""
        self._considered[service.pool] += considered
        self._placed[service.pool] += placed
        self._has_untried |= left > 0
        self._has_stale_refusals |= bool(placed and self._skipped)
        pool = self._state.snapshot.pool(service.pool)
        if refused and (pool.considered_per_cycle or pool.placed_per_cycle):
            self._skipped[service.key] = service, {**self.skipped_slots(service), **refused}


def why_not_start(state: PlanState, host: str) -> Reason | None:
    """Returns a reason if the host is already starting as many instances as its pool allows."""
    limit = state.snapshot.pool(state.snapshot.hosts[host].pool).starting_per_host
    if not limit:
        return None
    assignments = (
        each for each in state.ledger.assignments_on(host) if each.goal in ("run", "overlap")
    )
    reports = map(state.snapshot.report, assignments)
    starting = sum(not (report.ready or report.is_failing) for report in reports)
    if starting < limit:
        return None
    return Reason("paced", f"{host} starts {counted(limit, 'instance')} at a time")
