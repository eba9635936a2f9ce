"""Explains a placement: what every rule says about every host, for one instance."""

from typing import NamedTuple, get_args

import numpy as np

from serviced_sched.model.expressions import parse_ranking
from serviced_sched.model.service import Service
from serviced_sched.placement.host_view import RankingFacts, host_loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Restriction, Rule, Stage
from serviced_sched.placement.select import choose, preferences_for
from serviced_sched.placement.strategies import PLUGIN_ERRORS, find_strategy
from serviced_sched.placement.strategy_api import HostLoad, score
from serviced_sched.placement.unknown_names import names_in_options

_NO_FIX_DISTANCE = 2.0  # the distance of a refusal that has no fix


class Refusal(NamedTuple):
    rule: str
    reason: str
    fix: str | None


class HostResult(NamedTuple):
    host: str
    refusals: list[Refusal]
    distance: float  # how far the host is from fitting; the lowest is the nearest
    score: int  # serviced's score, with the instance on the host
    siblings: int
    instances: int

    @property
    def fix(self) -> str | None:
        """The changes that together would make the instance fit here, if every refusal has one."""
        fixes = [refusal.fix for refusal in self.refusals]
        if not fixes or None in fixes:
            return None
        return f"fits on {self.host} {' and '.join(filter(None, fixes))}"


class Explanation(NamedTuple):
    results: list[HostResult]
    funnel: dict[Stage, int]  # the hosts that are left after each stage

    @property
    def nearest(self) -> list[HostResult]:
        return sorted(self.results, key=lambda result: result.distance)

    @property
    def fix(self) -> str | None:
        """The fix for the nearest host that has one. It is None if some host fits already."""
        if self.funnel["matching"]:
            return None
        return next(filter(None, (result.fix for result in self.nearest)), None)


class _StrategyRestriction(Restriction):
    """Shows the hosts that a strategy's `accepts` refuses as if a rule had refused them."""

    name, stage = "strategy", "matching"


def explain_hosts(ledger: Ledger, request: PlacementRequest, why_only: str = "") -> Explanation:
    """Asks every rule about every host.

    If the request is for only one host, `why_only` is the refusal for all the others.
    """
    service, only_host = request.service, request.only_host
    table, config = ledger.table, ledger.service_adapter(service)
    rules = [*ledger.rules, *_strategy_restrictions(ledger, service)]
    if only_host:
        rules.append(Restriction(ledger, table.only(only_host), why_only))
    refusals: list[list[Refusal]] = [[] for _ in table.names]
    distance, remaining = np.zeros(len(table)), np.ones(len(table), bool)
    funnel = {}
    for stage in get_args(Stage):
        for rule in (rule for rule in rules if rule.stage == stage):
            if (room := rule.room(request)) is None or room.all():
                continue
            remaining &= room > 0
            rule_distance = rule.distance(request)
            for row in np.flatnonzero(room == 0).tolist():
                if rule.follows_data and only_host not in (None, table.names[row]):
                    continue  # `why_only` gives the same reason
                fix = rule.fix(request, row)
                refusals[row].append(Refusal(rule.name, rule.refusal(request, row), fix))
                distance[row] += rule_distance[row] if fix else _NO_FIX_DISTANCE
        funnel[stage] = int(remaining.sum())
    load = host_loads(ledger, service)
    figures = (distance, score(config, load).value, load.siblings, load.instances)
    columns = (np.broadcast_to(column, len(table)).tolist() for column in figures)
    return Explanation(
        [HostResult(*row) for row in zip(table.names, refusals, *columns, strict=True)], funnel
    )


def find_gang_fix(ledger: Ledger, request: PlacementRequest, members: int) -> str | None:
    """Returns the nearest fix for the first gang member that does not fit beside the others."""
    with ledger.trial() as trial:
        while members and (hosts := choose(ledger, request, members).hosts):
            for host in hosts:
                trial.place(request, host)
            members -= len(hosts)
        fix = explain_hosts(ledger, request).fix if members else None
    return f"one more of its gang {fix}" if fix else None


def _strategy_restrictions(ledger: Ledger, service: Service) -> list[Rule]:
    config = ledger.service_adapter(service)
    try:
        accepts = find_strategy(config.host_policy).accepts
        if not accepts or not isinstance(service.instances, int):
            return []
        accepted = accepts(config, host_loads(ledger, service))
        mask = np.broadcast_to(accepted, len(ledger.table)).astype(bool)
    except PLUGIN_ERRORS:  # The service's pending reason reports the error.
        return []
    return [_StrategyRestriction(ledger, mask, f"is declined by strategy {config.host_policy}")]


def compare_host(
    ledger: Ledger, request: PlacementRequest, host: str, explanation: Explanation
) -> str:
    """Says how this host compares with the best other host now.

    Remove the instance from the ledger before calling it.
    """
    results = {each.host: each for each in explanation.results}
    if results[host].refusals:
        return f"today it would be refused: {results[host].refusals[0].reason}"
    best = next(iter(choose(ledger, request, 1).hosts), None)
    with ledger.trial() as trial:
        trial.restrict(~ledger.table.only(host))
        other = next(iter(choose(ledger, request, 1).hosts), None)
    if other is None:
        return "no other host could take it today"
    winner, loser = (host, other) if best == host else (other, host)
    why = _why_winner_wins(ledger, request.service, results[winner], results[loser])
    still = "still " if winner == host else ""
    return f"today {winner} would {still}beat {loser}: {why}"


def _why_winner_wins(
    ledger: Ledger, service: Service, winner: HostResult, loser: HostResult
) -> str:
    name = ledger.service_adapter(service).host_policy
    rows = [ledger.table.row[each.host] for each in (winner, loser)]
    for what, cost, _ in preferences_for(ledger, find_strategy(name), service):
        if cost[rows[0]] != cost[rows[1]]:
            return f"it is better for {what}"
    if ledger.places_by_estimates(service):
        busy = ledger.too_busy_for(service)
        fits = score(ledger.service_adapter(service), host_loads(ledger, service)).fits
        winner_fits, loser_fits = np.broadcast_to(fits, len(ledger.table))[rows]
        if winner_fits and not loser_fits:
            return f"{loser.host} is {'busy' if rows[1] in busy else 'full by estimates'}"
    if not (rank := find_strategy(name).rank):  # This strategy does not use serviced's score.
        facts = RankingFacts(ledger, service)
        values = {
            fact: parse_ranking(f'"{fact}"').value(facts)[rows]
            for fact in names_in_options(ledger.snapshot, service)
        }
        shown = [
            f"{fact} {a:.12g} against {b:.12g}" for fact, (a, b) in sorted(values.items()) if a != b
        ]
        return _describe_preference(name, shown)
    config, columns = ledger.service_adapter(service), host_loads(ledger, service)
    first, second = (rank(config, HostLoad(*(int(c[row]) for c in columns))) for row in rows)
    if tuple(first) == tuple(second):  # The strategy ignores any other difference.
        return "they tie, and the lower name wins"
    differences = [
        f"{figure} {getattr(winner, figure)} against {getattr(loser, figure)}"
        for figure in ("siblings", "score", "instances")
        if getattr(winner, figure) != getattr(loser, figure)
    ]
    return _describe_preference(name, differences)


def _describe_preference(strategy: str, differences: list[str]) -> str:
    details = f", with {', '.join(differences)}" if differences else ""
    return f"{strategy} prefers it{details}"
