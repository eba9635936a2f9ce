"""Validates changes against the whole cluster, which the checks of a single file cannot do."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from serviced_sched.model.errors import BadInput, Blocked, Problem, did_you_mean
from serviced_sched.model.hidden_values import has_placeholders
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.checks.imports import find_import_problems
from serviced_sched.placement.strategies import find_traits, why_unusable
from serviced_sched.planning.quotas import growth_over_quota
from serviced_sched.planning.replace.rollout import why_update_is_impossible
from serviced_sched.planning.start_order import level_rank
from serviced_sched.planning.state import PlanState

_MAX_DEPENDENCY_PROBLEMS = 100  # because each suggestion is slow to find


def check_changes(
    after: Snapshot,
    services: Collection[Service],
    pools: Iterable[Pool],
    earlier: Container[str] = (),
) -> None:
    """Raises BadInput if a strategy, a dependency or an import is invalid after the changes.

    `earlier` holds the keys of the services that existed before the changes.
    """
    problems = [
        Problem(f"pool {pool.name}: {reason}", pool=pool.name)
        for pool in pools
        if (reason := why_unusable(pool.strategy, pool.strategy_options))
    ]
    for service in services:
        if service.state != "removed" and (service.strategy or service.strategy_options):
            strategy = service.strategy or after.pool(service.pool).strategy
            reason = why_unusable(strategy, service.strategy_options)
            if reason := reason or _why_cannot_restart_together(service):
                problems.append(_service_problem(service, reason))
    changed: dict[str, list[str]] = defaultdict(list)
    for service in services:
        changed[service.app].append(service.name)
    # A new service that depends on nothing cannot break the start order of its app.
    apps_to_check = {s.app for s in services if s.depends_on or s.task.imports or s.key in earlier}
    services_by_app: dict[str, dict[str, Service]] = {app: {} for app in apps_to_check}
    if apps_to_check:
        for service in after.services.values():
            if service.app in apps_to_check and not service.run:
                services_by_app[service.app][service.name] = service
    found = (
        p
        for app in sorted(apps_to_check)
        for p in _find_dependency_problems(services_by_app[app], changed[app])
    )
    problems += islice(found, _MAX_DEPENDENCY_PROBLEMS)
    if problems:
        raise BadInput(*problems)


def check_updates(after: Snapshot, updated: Iterable[Service]) -> None:
    """Raises Blocked if an update could neither stop an old instance nor start a new one first."""
    if not (with_minimum := [service for service in updated if service.min_available]):
        return
    state = PlanState(after)
    for service in with_minimum:
        for reason in why_update_is_impossible(state, state.ledger.service(service.key)):
            raise Blocked(
                f"{service.key} cannot be updated, so nothing was changed. {reason}; "
                "lower min_available, or make room for one more instance"
            )


def check_quota_growth(before: Snapshot, after: Snapshot) -> None:
    """Raises Blocked if instances that are already placed would grow past a quota.

    The placement rules cannot prevent that, because those instances are not placed again.
    """
    for app, excess in growth_over_quota(before, after):
        raise Blocked(
            f"app {app}'s placed instances would grow to {excess}, so nothing was changed; "
            "ask for less or for fewer, or have the quota raised"
        )


def find_placeholders(services: Iterable[Service]) -> Iterator[Problem]:
    for service in services:
        if has_placeholders(service):
            yield _service_problem(
                service,
                "it has placeholders from a viewer's snapshot in place of its values, so it cannot "
                "be applied; write the real values, or take the snapshot with an operator's token",
            )


def find_unrunnable(services: Iterable[Service]) -> Iterator[Problem]:
    """Yields the problems of services that can be planned, but cannot be applied."""
    for service in services:
        if not service.task.runtime:
            yield _service_problem(service, "nothing to run; give it an image or a command")
        yield from find_placeholders([service])
        if service.unexpanded:
            yield _service_problem(
                service,
                f"its command holds {', '.join(service.unexpanded)}, which cannot be expanded; "
                "write the value in its place",
            )


def _find_dependency_problems(
    app_services: dict[str, Service], changed: list[str]
) -> Iterator[Problem]:
    live = {name: service for name, service in app_services.items() if service.state != "removed"}
    for service in live.values():
        yield from (
            _service_problem(service, fault)
            for fault in find_import_problems(service, app_services)
        )
        for name in service.depends_on:
            if name in app_services and name not in live:
                yield _service_problem(
                    service, f"it depends on {name}; remove both, or drop the dependency"
                )
            elif name not in live:
                hint = did_you_mean(name, live) or "; define it, or drop the dependency"
                yield _service_problem(
                    service, f"depends_on: app {service.app} has no service {name}{hint}"
                )
            elif level_rank(live[name].start_level) > level_rank(service.start_level):
                yield _service_problem(
                    service,
                    f"it depends on {name}, whose start_level is later; "
                    f"give {name} a start_level from 1 to {service.start_level}",
                )
    try:
        TopologicalSorter({n: s.depends_on for n, s in live.items() if s.depends_on}).prepare()
    except CycleError as error:
        ring = error.args[1][:0:-1]
        # The cycle starts at a service in the files, so that the error can point to a line.
        positions = {name: position for position, name in enumerate(ring)}
        start = next((positions[name] for name in changed if name in positions), 0)
        cycle = [*ring[start:], *ring[: start + 1]]
        yield _service_problem(
            live[cycle[0]], f"depends_on is a cycle: {' -> '.join(cycle)}; drop one link"
        )


def _why_cannot_restart_together(service: Service) -> str:
    """A file can be checked for this only by the strategy's name, so it is checked here too."""
    option = "restartAllOnInstanceChanged"
    if option in service.change_options and find_traits(service.strategy).separation == "require":
        return f"{option} cannot be used with {service.strategy}, which requires separation"
    return ""


def _service_problem(service: Service, message: str) -> Problem:
    return Problem(f"service {service.name}: {message}", service=service.key)
