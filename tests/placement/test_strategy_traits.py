"""The scheduler treats a strategy by what it declares, and never by its name."""

from importlib.metadata import EntryPoint
from random import Random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.capacity import capacity
from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.errors import BadInput
from serviced_sched.model.task import Task, Volume
from serviced_sched.operations.validation import check_changes
from serviced_sched.placement import strategies
from serviced_sched.placement.strategies import Strategy, StrategyTraits
from tests.support.builders import G, cluster, host, reasons, service, where

BUILT_IN = [
    *("balance", "pack", "prefer-separate", "require-separate"),
    *("rank", "weighted", "least-waste", "min-variance"),
]


@pytest.fixture
def install(monkeypatch):
    """Installs an entry point under the name `mine`."""
    strategies.find_strategy.cache_clear()
    yield lambda point: monkeypatch.setitem(strategies._installed(), "mine", point)
    strategies.find_strategy.cache_clear()


def decisions(strategy, seed):
    draw = Random(seed)
    hosts = [host(name, memory=draw.choice([8, 12]) * G) for name in "abcd"]
    shared = Task(image="db", volumes=(Volume("volume", "data", "/data"),))
    services = [
        service("web", 4, cpu=500, memory=draw.randint(1, 2) * G, strategy=strategy),
        service("api", 3, cpu=1000, memory=draw.randint(3, 6) * G, strategy=strategy),
    ]
    crowded, empty = cluster(hosts, services[:1], {"web": "aaab"}), cluster(hosts, services)
    placed = preview(empty, 0).outcome
    solved = optimize(empty, 0, 60)
    moved = rebalance(crowded, 0)
    room = capacity(placed, 0, services[0], "host")
    with_data = preview(cluster(hosts, [service("db", 2, shared, strategy=strategy)]), 0).outcome
    return {
        "plan": [where(placed, "web"), where(placed, "api"), where(with_data, "db")],
        "rebalance": (moved.moves, moved.before, moved.after),
        "consolidate": rebalance(placed, 0, consolidate=True).moves,
        "solver": (solved.suggestions, solved.notes, solved.status),
        "check": [failure[:3] for failure in check(placed, 0, "host", 60).failures],
        "capacity": (room.fit, room.redundant),
    }


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_strategy_behaves_the_same_under_another_name(install, name):
    original = strategies._installed()[name]
    install(EntryPoint("mine", original.value, original.group))
    for seed in range(2):
        assert decisions("mine", seed) == decisions(name, seed)


def first_host(service, hosts):
    return hosts[0]


def plugin(**attributes):
    return SimpleNamespace(select_host=first_host, **attributes)


@pytest.mark.parametrize(("declared", "moves"), [({}, 0), ({"objective": "spread"}, 2)])
def test_only_a_strategy_that_spreads_is_rebalanced_for_evenness(install, declared, moves):
    install(SimpleNamespace(load=lambda: plugin(**declared)))
    snapshot = cluster("ab", [service("web", 4, strategy="mine")], {"web": "aaaa"})
    assert len(rebalance(snapshot, 0).moves) == moves


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"objective": "even"}, "objective = 'even'; set it to 'spread' or 'pack'"),
        ({"separation": True}, "separation = True; set it to 'none' or 'prefer' or 'require'"),
        ({"accepts_any_host": 1}, "accepts_any_host = 1; set it to True or False"),
    ],
)
def test_a_bad_attribute_leaves_only_its_own_service_pending(install, declared, message):
    install(SimpleNamespace(load=lambda: plugin(**declared)))
    web = service("web", strategy="mine")
    outcome = preview(cluster("a", [web, replace(web, name="other", strategy="")]), 0).outcome
    assert reasons(outcome, "web") == {0: f"strategy mine has {message}, or remove it"}
    assert where(outcome, "other") == {0: "a"}


def test_a_helper_function_named_objective_declares_nothing():
    assert Strategy.of(plugin(objective=first_host)).traits == StrategyTraits()


def test_any_strategy_that_requires_separation_cannot_restart_all_together(install):
    install(SimpleNamespace(load=lambda: plugin(separation="require")))
    web = service("web", strategy="mine", change_options=("restartAllOnInstanceChanged",))
    with pytest.raises(BadInput, match="cannot be used with mine, which requires separation"):
        check_changes(cluster("a", [web]), [web], [])
