"""What is minimised once the most instances are placed."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from serviced_sched.analysis.solver.constraints import spread_groups
from serviced_sched.analysis.solver.milp import Terms, ones
from serviced_sched.analysis.solver.problem import Problem
from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.strategies import Objective, find_strategy, strategy_of
from serviced_sched.placement.table import Vector

_TANGENTS = 12  # that stand in for a parabola


def on_burst_hosts(problem: Problem) -> Terms:
    bursting = (entries for row, entries in problem.on_host.items() if problem.table.burst[row])
    return ones(column for entries in bursting for _, column in entries)


def hosts_opened(problem: Problem) -> Terms:
    program, opened = problem.program, []
    for row, entries in problem.on_host.items():
        if problem.table.instances[row]:
            continue
        opened.append(program.column(1))
        for _, column in entries:
            program.row([(column, 1), (opened[-1], -program.upper[column])], 0)
        # Implied by the rest, but it is what proves that fewer hosts will not do.
        for resource, total in _totals(problem, row).items():
            fitting = (entry for entry in entries if not entry[0].service.oversubscribe)
            parts = [(c, getattr(batch.service, resource) / total) for batch, c in fitting]
            program.row([*parts, (opened[-1], -1.000001)], 0)
    return ones(opened)


def departures(problem: Problem, keys: Collection[str]) -> Terms:
    """How many instances are not where the ordinary plan has one."""
    terms: Terms = []
    for key in keys:
        for _, column in problem.of(key):
            usual = problem.ordinary[column]
            terms.append((problem.program.excess([(column, 1)], usual) if usual else column, 1))
    return terms


def crowding(problem: Problem) -> list[Terms]:
    """For each depth of spread, and then for preferred separation: the pairs that share a group."""
    depths: dict[int, Terms] = defaultdict(list)
    separate: Terms = []
    for key, service in problem.services.items():
        for depth, groups in enumerate(spread_groups(problem, service)):
            depths[depth] += _pairs(problem, key, groups)
        if problem.ledger.traits(service).separation == "prefer":
            separate += _pairs(problem, key, np.arange(len(problem.table)))
    return [*depths.values(), separate]


def fullness(problem: Problem) -> Terms:
    """Even for the services that balance, high for those that pack, and as usual for the rest."""
    ledger = problem.ledger
    aims = {
        k: _aim(ledger, s) for k, s in problem.services.items() if ledger.traits(s).accepts_any_host
    }
    terms = departures(problem, [key for key, aim in aims.items() if not aim])
    table, program = problem.table, problem.program
    for row, entries in problem.on_host.items():
        totals = _totals(problem, row)
        used = {"cpu": int(table.used_cpu[row]), "memory": int(table.used_memory[row])}
        if packing := [c for batch, c in entries if aims.get(batch.service.key) == "pack"]:
            full = max((used[resource] / total for resource, total in totals.items()), default=0)
            terms.append((program.switch(packing), max(1 - full, 0.01)))
        balancing = [entry for entry in entries if aims.get(entry[0].service.key) == "spread"]
        for resource, total in totals.items():
            if not any(getattr(batch.service, resource) for batch, _ in balancing):
                continue
            before, square = used[resource] / total, program.column(whole=False)
            added = program.column(whole=False)
            parts = [(c, getattr(batch.service, resource) / total) for batch, c in balancing]
            program.row([*parts, (added, -1)], 0)
            for at in np.linspace(before, 1, _TANGENTS).tolist():
                program.row([(added, 2 * at), (square, -1)], (at - before) ** 2)
            terms.append((square, 1))
    return terms


def _aim(ledger: Ledger, service: Service) -> Objective | None:
    """The solver rates each host alone, so it cannot imitate a strategy that weighs them all."""
    strategy = find_strategy(strategy_of(ledger.snapshot, service)[0])
    return None if strategy.place or strategy.select_hosts else strategy.traits.objective


def _totals(problem: Problem, row: int) -> dict[str, int]:
    totals = {"cpu": problem.table.total_cpu[row], "memory": problem.table.total_memory[row]}
    return {resource: int(total) for resource, total in totals.items() if total > 0}


def _pairs(problem: Problem, key: str, groups: Vector) -> Terms:
    program, terms = problem.program, []
    standing = np.bincount(groups, problem.ledger.staying_counts(key)).tolist()
    columns = problem.grouped([key], groups)
    even = problem.wanted[key] // max(len(columns), 1)
    for group, own in columns.items():
        most, pairs = int(min(program.most(own), problem.wanted[key])), program.column(whole=False)
        # Exact for few instances and near an even share, and a little low elsewhere.
        steps = {*np.linspace(0, most - 1, _TANGENTS).round().tolist(), even - 1, even, even + 1}
        for step in sorted(step for step in steps if 0 <= step < most):
            program.row([*ones(own, standing[group] + step), (pairs, -1)], step * (step + 1) / 2)
        terms.append((pairs, 1.0))
    return terms
