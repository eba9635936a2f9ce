"""Checks that need the whole cluster, not one file."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from serviced_sched.model.errors import BadInput, Blocked, Problem, did_you_mean
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.checks.imports import find_import_problems
from serviced_sched.placement.strategies import find_traits, why_unusable
from serviced_sched.planning.quotas import growth_over_quota
from serviced_sched.planning.replace.rollout import impossible
from serviced_sched.planning.start_order import level_rank
from serviced_sched.planning.state import PlanState

_MAX_DISORDER = 100  # problems of order that are looked for, as each hint is slow to find


def check_changes(
    after: Snapshot,
    services: Collection[Service],
    pools: Iterable[Pool],
    earlier: Container[str] = (),
) -> None:
    """Raise BadInput unless these records make sense in the cluster that they result in."""
    problems = [
        Problem(f"pool {pool.name}: {why}", pool=pool.name)
        for pool in pools
        if (why := why_unusable(pool.strategy, pool.strategy_options))
    ]
    for service in services:
        if service.state != "removed" and (service.strategy or service.strategy_options):
            strategy = service.strategy or after.pool(service.pool).strategy
            why = why_unusable(strategy, service.strategy_options)
            if why := why or _why_cannot_restart_together(service):
                problems.append(_about(service, why))
    changed: dict[str, list[str]] = defaultdict(list)
    for service in services:
        changed[service.app].append(service.name)
    # One that is new, and depends on nothing, cannot upset its app's order.
    touched = {s.app for s in services if s.depends_on or s.task.imports or s.key in earlier}
    members: dict[str, dict[str, Service]] = {app: {} for app in touched}
    for service in after.services.values() if touched else ():
        if service.app in touched:
            members[service.app][service.name] = service
    disorder = (p for app in sorted(touched) for p in _order_problems(members[app], changed[app]))
    problems += islice(disorder, _MAX_DISORDER)
    if problems:
        raise BadInput(*problems)


def check_updates(after: Snapshot, updated: Iterable[Service]) -> None:
    """Raise Blocked if an update could only stall, as it may neither stop nor start first."""
    if not (strict := [service for service in updated if service.min_available]):
        return
    state = PlanState(after)
    for service in strict:
        for why in impossible(state, state.ledger.service(service.key)):
            raise Blocked(
                f"{service.key} cannot be updated, so nothing was changed. {why}; "
                "lower min_available, or make room for one more instance"
            )


def check_quota_growth(before: Snapshot, after: Snapshot) -> None:
    """Raise Blocked if placed instances would grow past a quota, which placing could not stop."""
    for app, excess in growth_over_quota(before, after):
        raise Blocked(
            f"app {app}'s placed instances would grow to {excess}, so nothing was changed; "
            "ask for less or for fewer, or have the quota raised"
        )


def find_unrunnable(services: Iterable[Service]) -> Iterator[Problem]:
    """What can be planned but not applied."""
    for service in services:
        if not service.task.runtime:
            yield _about(service, "nothing to run; give it an image or a command")
        if service.unexpanded:
            yield _about(
                service,
                f"its command holds {', '.join(service.unexpanded)}, which cannot be expanded; "
                "write the value in its place",
            )


def _order_problems(app: dict[str, Service], changed: list[str]) -> Iterator[Problem]:
    live = {name: service for name, service in app.items() if service.state != "removed"}
    for service in live.values():
        yield from (_about(service, fault) for fault in find_import_problems(service, app))
        for name in service.depends_on:
            if name in app and name not in live:
                yield _about(service, f"it depends on {name}; remove both, or drop the dependency")
            elif name not in live:
                hint = did_you_mean(name, live) or "; define it, or drop the dependency"
                yield _about(service, f"depends_on: app {service.app} has no service {name}{hint}")
            elif level_rank(live[name].start_level) > level_rank(service.start_level):
                yield _about(
                    service,
                    f"it depends on {name}, whose start_level is later; "
                    f"give {name} a start_level from 1 to {service.start_level}",
                )
    try:
        TopologicalSorter({n: s.depends_on for n, s in live.items() if s.depends_on}).prepare()
    except CycleError as error:
        ring = error.args[1][:0:-1]
        # Told from a service that is in the files, which have lines to point at.
        places = {name: place for place, name in enumerate(ring)}
        start = next((places[name] for name in changed if name in places), 0)
        cycle = [*ring[start:], *ring[: start + 1]]
        yield _about(live[cycle[0]], f"depends_on is a cycle: {' -> '.join(cycle)}; drop one link")


def _why_cannot_restart_together(service: Service) -> str:
    """A file can be checked for this only by the strategy's name, so it is checked here too."""
    option = "restartAllOnInstanceChanged"
    if option in service.change_options and find_traits(service.strategy).separation == "require":
        return f"{option} cannot be used with {service.strategy}, which requires separation"
    return ""


def _about(service: Service, message: str) -> Problem:
    return Problem(f"service {service.name}: {message}", service=service.key)
