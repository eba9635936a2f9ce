"""Builds the objectives that choose among the plans that place the most instances.

Each function returns terms for the solver to minimise, and adds any columns and rows that those
terms need. `solve.py` decides their order.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from serviced_sched.analysis.packing.usage import (
    find_used_hosts,
    packed_free,
    packed_size,
    uses_host,
)
from serviced_sched.analysis.solver.constraints import find_spread_groups
from serviced_sched.analysis.solver.integer_program import Terms, Values, sum_of
from serviced_sched.analysis.solver.problem import Problem
from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.strategies import Objective, find_strategy, strategy_of
from serviced_sched.placement.table import Vector

_TANGENTS = 12  # The number of straight lines that approximate a parabola.


def on_burst_hosts(problem: Problem) -> Terms:
    """Returns terms that count the instances placed on burst hosts."""
    bursting = (entries for row, entries in problem.on_host.items() if problem.table.burst[row])
    return sum_of(column for entries in bursting for _, column in entries)


def new_hosts(problem: Problem) -> Terms:
    """Returns terms that count the unused hosts that come into use."""
    program, indicators, is_used = problem.program, [], find_used_hosts(problem.ledger)
    for row, on_host in problem.on_host.items():
        entries = [entry for entry in on_host if uses_host(entry[0].service)]
        if is_used[row] or not entries:
            continue
        indicators.append(program.add_column(1))
        for _, column in entries:
            program.add_row([(column, 1), (indicators[-1], -program.upper[column])], 0)
        # The other rows imply these, but the solver needs them to prove that fewer hosts are not
        # enough.
        for resource, total in _host_totals(problem, row).items():
            fitting = (entry for entry in entries if not entry[0].service.oversubscribe)
            parts = [(c, getattr(batch.service, resource) / total) for batch, c in fitting]
            program.add_row([*parts, (indicators[-1], -1.000001)], 0)
    return sum_of(indicators)


def limit_expected_use(problem: Problem, values: Values) -> None:
    """Keeps the search for fewer hosts from treating what is not reserved as free.

    With the estimates, no host may get more than it has free, or than it has in `values` or in the
    ordinary plan. So the estimates leave no instance pending.
    """
    ledger, table = problem.ledger, problem.table
    sizes = {key: packed_size(ledger, service) for key, service in problem.services.items()}
    free, estimated = packed_free(table), resources.estimated(table)
    for row, entries in problem.on_host.items():
        columns = [column for _, column in entries]
        expected = np.array([sizes[batch.service.key] for batch, _ in entries]).T
        reserved = np.array([resources.size(batch.service) for batch, _ in entries]).T
        loads = expected @ values[columns], expected @ [problem.ordinary[c] for c in columns]
        most = np.maximum.reduce([free[:, row], *loads])
        for resource in np.flatnonzero((expected != reserved).any(1) | (estimated[:, row] > 0)):
            unit = expected[resource].max(initial=1)
            terms = list(zip(columns, (expected[resource] / unit).tolist(), strict=True))
            problem.program.force_row(terms, most[resource] / unit)


def changes_from_ordinary(problem: Problem, keys: Collection[str]) -> Terms:
    """Returns terms that count the instances that are not where the ordinary plan has one."""
    terms: Terms = []
    for key in keys:
        for _, column in problem.columns_of(key):
            ordinary = problem.ordinary[column]
            terms.append(
                (problem.program.add_excess([(column, 1)], ordinary) if ordinary else column, 1)
            )
    return terms


def crowding(problem: Problem) -> list[Terms]:
    """Returns objectives that count the pairs of a service's instances that share a group.

    There is one objective for each level of spread, and then one for preferred separation.
    """
    depths: dict[int, Terms] = defaultdict(list)
    separate: Terms = []
    for key, service in problem.services.items():
        for depth, groups in enumerate(find_spread_groups(problem, service)):
            depths[depth] += _count_pairs(problem, key, groups)
        if problem.ledger.traits(service).separation == "prefer":
            separate += _count_pairs(problem, key, np.arange(len(problem.table)))
    return [*depths.values(), separate]


def fullness(problem: Problem) -> Terms:
    """Returns terms that imitate each service's strategy.

    They favour an even load for services that spread, full hosts for services that pack, and the
    ordinary plan for the other services.
    """
    ledger = problem.ledger
    goals = {
        k: _find_objective(ledger, s)
        for k, s in problem.services.items()
        if ledger.traits(s).accepts_any_host
    }
    terms = changes_from_ordinary(problem, [key for key, goal in goals.items() if not goal])
    program = problem.program
    expected_cpu, expected_memory = problem.table.expected_cpu, problem.table.expected_memory
    for row, entries in problem.on_host.items():
        totals = _host_totals(problem, row)
        used = {"cpu": int(expected_cpu[row]), "memory": int(expected_memory[row])}
        if packing := [c for batch, c in entries if goals.get(batch.service.key) == "pack"]:
            full = max((used[resource] / total for resource, total in totals.items()), default=0)
            terms.append((program.add_indicator(packing), max(1 - full, 0.01)))
        balancing = [entry for entry in entries if goals.get(entry[0].service.key) == "spread"]
        for resource, total in totals.items():
            if not any(getattr(batch.service, resource) for batch, _ in balancing):
                continue
            before, square = used[resource] / total, program.add_column(integer=False)
            added = program.add_column(integer=False)
            parts = [(c, getattr(batch.service, resource) / total) for batch, c in balancing]
            program.add_row([*parts, (added, -1)], 0)
            unreserved = 1 - int(getattr(problem.table, f"used_{resource}")[row]) / total
            for at in np.linspace(before, before + unreserved, _TANGENTS).tolist():
                program.add_row([(added, 2 * at), (square, -1)], (at - before) ** 2)
            terms.append((square, 1))
    return terms


def _find_objective(ledger: Ledger, service: Service) -> Objective | None:
    """Returns the objective of the service's strategy, or None if the solver cannot imitate it.

    The solver rates each host alone, so it cannot imitate a strategy that compares all the hosts.
    It knows no estimate of a new instance either.
    """
    if service.key in ledger.estimated_services and ledger.places_by_estimates(service):
        return None
    strategy = find_strategy(strategy_of(ledger.snapshot, service)[0])
    return None if strategy.place or strategy.select_hosts else strategy.traits.objective


def _host_totals(problem: Problem, row: int) -> dict[str, int]:
    totals = {"cpu": problem.table.total_cpu[row], "memory": problem.table.total_memory[row]}
    return {resource: int(total) for resource, total in totals.items() if total > 0}


def _count_pairs(problem: Problem, key: str, groups: Vector) -> Terms:
    """Returns terms that count the pairs of the service's instances in each group of hosts."""
    program, terms = problem.program, []
    existing = np.bincount(groups, problem.ledger.staying_counts(key)).tolist()
    columns = problem.group_columns([key], groups)
    even_share = problem.wanted[key] // max(len(columns), 1)
    for group, group_columns in columns.items():
        most = int(min(program.max_sum(group_columns), problem.wanted[key]))
        pairs = program.add_column(integer=False)
        # The count is exact for few instances and near an even share. Elsewhere it is a little low.
        steps = {
            *np.linspace(0, most - 1, _TANGENTS).round().tolist(),
            even_share - 1,
            even_share,
            even_share + 1,
        }
        for step in sorted(step for step in steps if 0 <= step < most):
            program.add_row(
                [*sum_of(group_columns, existing[group] + step), (pairs, -1)], step * (step + 1) / 2
            )
        terms.append((pairs, 1.0))
    return terms
