"""Every rule's verdict on every host, for one instance."""

from typing import NamedTuple, get_args

import numpy as np

from serviced_sched.model.expressions import parse_ranking
from serviced_sched.model.service import Service
from serviced_sched.placement.facts import HostFacts
from serviced_sched.placement.host_view import loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Restriction, Rule, Stage
from serviced_sched.placement.select import choose, preferences
from serviced_sched.placement.strategies import PLUGIN_ERRORS, find_strategy
from serviced_sched.placement.strategy_api import HostLoad, score
from serviced_sched.placement.unknown_names import named_in_options

_BEYOND_REPAIR = 2.0  # the distance of a refusal that has no fix


class Refusal(NamedTuple):
    rule: str
    reason: str
    fix: str | None


class HostResult(NamedTuple):
    host: str
    refusals: list[Refusal]
    distance: float  # orders the misses, nearest first
    score: int  # serviced's, with the instance on it
    siblings: int
    instances: int

    @property
    def fix(self) -> str | None:
        fixes = [refusal.fix for refusal in self.refusals]
        if not fixes or None in fixes:
            return None
        return f"fits on {self.host} {' and '.join(filter(None, fixes))}"


class Explanation(NamedTuple):
    results: list[HostResult]
    funnel: dict[Stage, int]  # the hosts that are left after each stage

    @property
    def nearest(self) -> list[HostResult]:
        return sorted(self.results, key=lambda verdict: verdict.distance)

    @property
    def fix(self) -> str | None:
        """The nearest one, if no host will do as it is."""
        if self.funnel["matching"]:
            return None
        return next(filter(None, (verdict.fix for verdict in self.nearest)), None)


class _DeclinedRule(Restriction):
    name, stage = "strategy", "matching"


def explain_hosts(ledger: Ledger, request: PlacementRequest, why_only: str = "") -> Explanation:
    service, only = request.service, request.only_host
    table, config = ledger.table, ledger.service_adapter(service)
    rules = [*ledger.rules, *_strategy_rule(ledger, service)]
    if only:
        rules.append(Restriction(ledger, table.only(only), why_only))
    refusals: list[list[Refusal]] = [[] for _ in table.names]
    distance, left = np.zeros(len(table)), np.ones(len(table), bool)
    funnel = {}
    for stage in get_args(Stage):
        for rule in (rule for rule in rules if rule.stage == stage):
            if (room := rule.room(request)) is None or room.all():
                continue
            left &= room > 0
            far = rule.distance(request)
            for row in np.flatnonzero(room == 0).tolist():
                if rule.follows_data and only not in (None, table.names[row]):
                    continue  # `why_only` gives the same reason
                fix = rule.fix(request, row)
                refusals[row].append(Refusal(rule.name, rule.refusal(request, row), fix))
                distance[row] += far[row] if fix else _BEYOND_REPAIR
        funnel[stage] = int(left.sum())
    load = loads(ledger, service)
    figures = (distance, score(config, load).value, load.siblings, load.instances)
    columns = (np.broadcast_to(column, len(table)).tolist() for column in figures)
    return Explanation(
        [HostResult(*row) for row in zip(table.names, refusals, *columns, strict=True)], funnel
    )


def find_gang_fix(ledger: Ledger, request: PlacementRequest, members: int) -> str | None:
    """The nearest fix for the first member that finds no room beside the others."""
    with ledger.trial() as trial:
        while members and (hosts := choose(ledger, request, members).hosts):
            for host in hosts:
                trial.place(request, host)
            members -= len(hosts)
        fix = explain_hosts(ledger, request).fix if members else None
    return f"one more of its gang {fix}" if fix else None


def _strategy_rule(ledger: Ledger, service: Service) -> list[Rule]:
    config = ledger.service_adapter(service)
    try:
        accepts = find_strategy(config.host_policy).accepts
        if not accepts or not isinstance(service.instances, int):
            return []
        accepted = accepts(config, HostLoad(*(column.copy() for column in loads(ledger, service))))
        mask = np.broadcast_to(accepted, len(ledger.table)).astype(bool)
    except PLUGIN_ERRORS:  # the pending reason tells of it
        return []
    return [_DeclinedRule(ledger, mask, f"is declined by strategy {config.host_policy}")]


def compare_host(ledger: Ledger, request: PlacementRequest, host: str, found: Explanation) -> str:
    """How a host compares today. Ask with the instance taken out of the ledger."""
    verdict = {each.host: each for each in found.results}
    if verdict[host].refusals:
        return f"today it would be refused: {verdict[host].refusals[0].reason}"
    best = next(iter(choose(ledger, request, 1).hosts), None)
    with ledger.trial() as trial:
        trial.restrict(~ledger.table.only(host))
        rival = next(iter(choose(ledger, request, 1).hosts), None)
    if rival is None:
        return "no other host could take it today"
    winner, loser = (host, rival) if best == host else (rival, host)
    margin = _margin(ledger, request.service, verdict[winner], verdict[loser])
    return f"today {winner} would {'still ' * (winner == host)}beat {loser}: {margin}"


def _margin(ledger: Ledger, service: Service, winner: HostResult, loser: HostResult) -> str:
    name = ledger.service_adapter(service).host_policy
    rows = [ledger.table.row[each.host] for each in (winner, loser)]
    for what, cost, _ in preferences(ledger, find_strategy(name), service):
        if cost[rows[0]] != cost[rows[1]]:
            return f"it is better for {what}"
    if not (rank := find_strategy(name).rank):  # it does not go by serviced's score
        facts = HostFacts(ledger, service)
        values = {
            fact: parse_ranking(f'"{fact}"').value(facts)[rows]
            for fact in named_in_options(ledger.snapshot, service)
        }
        shown = [
            f"{fact} {a:.12g} against {b:.12g}" for fact, (a, b) in sorted(values.items()) if a != b
        ]
        return f"{name} prefers it" + f", with {', '.join(shown)}" * bool(shown)
    config, columns = ledger.service_adapter(service), loads(ledger, service)
    first, second = (rank(config, HostLoad(*(int(c[row]) for c in columns))) for row in rows)
    if tuple(first) == tuple(second):  # whatever else differs, the strategy does not go by it
        return "they tie, and the lower name wins"
    differences = [
        f"{figure} {getattr(winner, figure)} against {getattr(loser, figure)}"
        for figure in ("siblings", "score", "instances")
        if getattr(winner, figure) != getattr(loser, figure)
    ]
    return f"{name} prefers it" + f", with {', '.join(differences)}" * bool(differences)
