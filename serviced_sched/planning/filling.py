"""Finding hosts for vacant slots."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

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
    state: WorkingState,
    service: Service,
    vacancies: Sequence[Vacancy],
    reasons: Reasons,
    *,
    together: bool = False,
) -> None:
    """With `together`, the new copies are held for a joint start."""

    def place(group: list[Vacancy], only: str | None) -> tuple[list[Vacancy], Choice]:
        choice = find_hosts(state, service, len(group), only)
        chosen = _why_chosen(state, service, only)
        for vacancy, host in zip(group, choice.hosts, strict=False):
            copy = state.new_copy(service, vacancy.slot, host, "hold" if together else "run")
            if together:
                copy = replace(copy, marks=("together",))
            if vacancy.lost:
                gone = f"{vacancy.lost.host} is lost"
                state.assign(copy, "start", f"{gone}; {chosen}", vacancy.lost.host)
                state.forget(vacancy.lost, gone)
            else:
                state.assign(copy, "start", chosen)
        return group[len(choice.hosts) :], choice

    by_host: dict[str | None, list[Vacancy]] = defaultdict(list)
    for vacancy in vacancies:
        by_host[vacancy.host or state.last_host(service, vacancy.slot)].append(vacancy)
    # Slots that want one host go first, so that their siblings do not take it.
    anywhere = by_host.pop(None, [])
    for host, group in by_host.items():
        left, choice = place(group, host)
        anywhere += (vacancy for vacancy in left if not vacancy.host)
        if tied := [vacancy.slot for vacancy in left if vacancy.host]:
            reasons.add(why_no_host(state, service, choice, host), tied)
    if anywhere:
        left, choice = place(sorted(anywhere, key=lambda vacancy: vacancy.slot), None)
        if left:
            reasons.add(why_no_host(state, service, choice, None), (v.slot for v in left))


def _why_chosen(state: WorkingState, service: Service, only: str | None) -> str:
    if service.instances == PER_HOST:
        return "one per host"
    if only:
        return "its data is there"
    if service.host:
        return "pinned"
    return f"chosen by {state.ledger.service_adapter(service).host_policy}"
