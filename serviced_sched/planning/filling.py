"""Finding hosts for vacant slots."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from serviced_sched.model.action import Waiting
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.choosing import Choice, choose, why_not
from serviced_sched.planning.slots import Vacancy
from serviced_sched.planning.working import WorkingState


class Reasons:
    """Why each of a service's slots waits."""

    def __init__(self) -> None:
        self._indexes: dict[str, list[int]] = defaultdict(list)

    def add(self, reason: str, indexes: Iterable[int]) -> None:
        self._indexes[reason].extend(indexes)

    def waiting(self) -> tuple[Waiting, ...]:
        return tuple(Waiting.of(why, indexes) for why, indexes in self._indexes.items() if indexes)


def find_hosts(state: WorkingState, service: Service, count: int, only: str | None) -> Choice:
    if only and service.instances == PER_HOST:  # there is nothing for a strategy to choose
        has_room = state.ledger.room(service)[state.ledger.table.row[only]]
        return Choice([only] if has_room else [])
    return choose(state.ledger, service, count, only)


def why_no_host(state: WorkingState, service: Service, choice: Choice, only: str | None) -> str:
    reason = why_not(state.ledger, service, choice, only)
    if only and service.instances != PER_HOST:
        return f"its data is on {only}, but {reason} (disposable_data: true would let it move)"
    return reason


def could_fill(state: WorkingState, service: Service, vacancies: Iterable[Vacancy]) -> bool:
    targets = {vacancy.host for vacancy in vacancies if not vacancy.behind}
    return any(find_hosts(state, service, 1, only).hosts for only in targets)


def fill(
    state: WorkingState, service: Service, vacancies: Sequence[Vacancy], reasons: Reasons
) -> None:
    by_target: dict[str | None, list[Vacancy]] = defaultdict(list)
    for vacancy in vacancies:
        by_target[vacancy.host].append(vacancy)
    # Slots that have only one possible host go first, so that their siblings do not take it.
    for only, group in sorted(by_target.items(), key=lambda item: item[0] is None):
        choice = find_hosts(state, service, len(group), only)
        chosen = _why_chosen(state, service, only)
        for vacancy, host in zip(group, choice.hosts, strict=False):
            copy = state.new_copy(service, vacancy.slot, host, "run")
            if vacancy.lost:
                gone = f"{vacancy.lost.host} is lost"
                state.assign(copy, f"{gone}; {chosen}", vacancy.lost.host)
                state.forget(vacancy.lost, gone)
            else:
                state.assign(copy, chosen)
        if left := group[len(choice.hosts) :]:
            reasons.add(why_no_host(state, service, choice, only), (v.slot for v in left))


def _why_chosen(state: WorkingState, service: Service, only: str | None) -> str:
    if service.instances == PER_HOST:
        return "one per host"
    if only:
        return "its data is there"
    if service.host:
        return "pinned"
    return f"chosen by {state.ledger.service_adapter(service).host_policy}"
