"""Every search obeys a new rule that defines only the required methods.

`OnePerRack` exists only in this file, and is also an example of how to write a rule.
"""

import re
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

import serviced_sched
from serviced_sched.analysis.after_loss import snapshot_after_loss
from serviced_sched.analysis.capacity import capacity
from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.host import Pool
from serviced_sched.placement import ledger
from serviced_sched.placement.rules import RULES
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import per_domain
from tests.support.builders import G, cluster, host, reasons, service, where


class OnePerRack(Rule):
    """A rack takes one instance of all the services that have the tag `racked`."""

    name, stage = "one_per_rack", "matching"

    def room(self, request):
        if "racked" not in request.service.tags:
            return None
        services = self.ledger.snapshot.services.values()
        counts = sum(
            self.ledger.staying_counts(each.key) for each in services if "racked" in each.tags
        )
        racks = self.table.domains("rack")
        return 1 * (per_domain(racks, counts)[racks.codes] == 0)

    def refusal(self, request, row):
        return f"{self.table.names[row]} is in a rack that has one already"


@pytest.fixture(autouse=True)
def register_rule(monkeypatch):
    monkeypatch.setattr(ledger, "RULES", (*RULES, OnePerRack))


def racks(layout, **fields):
    """Makes hosts from a layout like "ab c": a word is a rack, and a letter is a host."""
    groups = enumerate(layout.split())
    return [host(name, labels={"rack": f"r{n}"}, **fields) for n, own in groups for name in own]


def racked_service(name, instances=1, **fields):
    return service(name, instances, tags=("racked",), **fields)


def most_in_one_rack(snapshot, hosts=None):
    if hosts is None:
        own = (each for each in snapshot.assignments() if snapshot.services[each.service].tags)
        hosts = [each.host for each in own if each.is_active]
    return max(Counter(snapshot.hosts[name].labels["rack"] for name in hosts).values())


def failing_losses(snapshot):
    return {failure.lose: failure.verdict for failure in check(snapshot, 0, "host", 10).failures}


def losses_that_leave_some_pending(snapshot):
    outcomes = {
        h: preview(snapshot_after_loss(snapshot, [h], 0), 0).outcome for h in snapshot.hosts
    }
    return {name: "stuck" for name, outcome in outcomes.items() if any(outcome.waiting.values())}


def test_check_finds_the_host_loss_that_the_rule_makes_unrepairable():
    snapshot = cluster(racks("ab c"), [racked_service("web", 2)], {"web": "ac"})
    assert failing_losses(snapshot) == losses_that_leave_some_pending(snapshot) == {"c": "stuck"}


def test_check_agrees_with_a_plan_without_the_host():
    failures = 0
    for seed in range(12):
        draw = Random(seed)
        layout = draw.choice(["ab c d", "ab cd e", "a b c de", "abc d e"])
        services = [
            racked_service("web", 2, memory=draw.randint(1, 4) * G),
            racked_service("db", memory=draw.randint(1, 6) * G),
            service("other", draw.randint(1, 4), memory=draw.randint(1, 4) * G),
        ]
        snapshot = preview(cluster(racks(layout), services), 0).outcome
        assert not any(snapshot.waiting.values()), seed
        found = failing_losses(snapshot)
        assert found == losses_that_leave_some_pending(snapshot), seed
        failures += len(found)
    assert failures > 5


def test_required_redundancy_keeps_a_rack_spare():
    pool = Pool("default", redundancy="host")
    outcome = preview(cluster(racks("a b c"), [racked_service("web", 3)], pools=[pool]), 0).outcome
    assert len(where(outcome, "web")) == 2
    assert "requires redundancy" in reasons(outcome, "web")[2]


def test_capacity_counts_racks():
    snapshot = cluster(racks("a b c d"), [web := racked_service("web")], {"web": "a"})
    found = capacity(snapshot, 0, web, "host")
    assert (found.fit, found.redundant, found.limits) == (3, 2, [("one_per_rack", 4)])


def hosts_after(snapshot, plan, name):
    moved = {move.index: move.target for move in plan.moves if move.service == f"default.{name}"}
    return list((where(snapshot, name) | moved).values())


def test_rebalancing_fixes_a_rack_that_has_two_instances():
    snapshot = cluster(racks("ab cd"), [racked_service("web", 2)], {"web": "ab"})
    plan = rebalance(snapshot, 0)
    assert len(plan.moves) == 1
    assert most_in_one_rack(snapshot, hosts_after(snapshot, plan, "web")) == 1


@pytest.mark.parametrize("consolidate", [False, True])
def test_rebalancing_never_puts_two_instances_in_one_rack(consolidate):
    services = [
        racked_service("web", 2, memory=2 * G),
        service("fixed", memory=5 * G, movable=False),
    ]
    snapshot = cluster(racks("ab c"), services, {"web": "ac", "fixed": "c"})
    plan = rebalance(snapshot, 0, consolidate=consolidate)
    assert most_in_one_rack(snapshot, hosts_after(snapshot, plan, "web")) == 1


def test_preemption_stops_the_instance_elsewhere_in_the_rack():
    services = [racked_service("low", host="a"), racked_service("high", priority=5, host="b")]
    snapshot = cluster(racks("ab"), services, {"low": "a"}, [Pool("default", preempt=True)])
    outcome = preview(snapshot, 0).outcome
    assert (where(outcome, "high"), where(outcome, "low")) == ({0: "b"}, {})


def test_preemption_frees_no_host_in_a_rack_that_is_taken():
    services = [service("low", memory=8 * G, host="b"), racked_service("high", 2, priority=5)]
    pool = Pool("default", preempt=True)
    outcome = preview(cluster(racks("ab"), services, {"low": "b", "high": "a"}, [pool]), 0).outcome
    assert (where(outcome, "high"), where(outcome, "low")) == ({0: "a"}, {0: "b"})


def test_making_room_moves_nothing_into_a_rack_that_is_taken():
    services = [racked_service("web", 2, memory=2 * G), service("large", memory=7 * G)]
    snapshot = cluster(racks("a b"), services, {"web": "ab"}, [Pool("default", make_room=True)])
    assert where(preview(snapshot, 0).outcome, "web") == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    ("locality", "why"),
    [
        ("unknown", "rule one_per_rack does not say what it depends on"),
        ("group", "the solver has no formulation of rule one_per_rack"),
    ],
)
def test_the_solver_leaves_its_services_to_the_ordinary_plan(monkeypatch, locality, why):
    monkeypatch.setattr(OnePerRack, "locality", lambda self, service: locality)
    result = optimize(cluster(racks("ab cd"), [racked_service("web", 3)]), 0, 10, "fewest-hosts")
    assert result.notes == [f"default.web is as in the ordinary plan: {why}"]
    assert len(where(result.preview.outcome, "web")) == 2
    assert most_in_one_rack(result.preview.outcome) == 1


def test_the_solver_places_the_services_for_which_the_rule_is_fixed(monkeypatch):
    monkeypatch.setattr(OnePerRack, "locality", lambda self, s: "group" if s.tags else "fixed")
    sizes = {"one": 4, "two": 4, "large": 8}
    services = [
        racked_service("web", 3, memory=0),
        *(service(n, memory=m * G) for n, m in sizes.items()),
    ]
    result = optimize(cluster(racks("a b"), services), 0, 10)
    assert (result.ordinary.placed[0], result.best.placed[0]) == (4, 5)
    assert most_in_one_rack(result.preview.outcome) == 1


def test_a_rule_with_host_locality_is_not_treated_like_memory(monkeypatch):
    """The check must assume that each lost instance may use up a whole host."""
    monkeypatch.setattr(OnePerRack, "locality", lambda self, service: "host")
    hosts = [replace(each, memory=64 * G) for each in racks("a b c")]
    snapshot = cluster(hosts, [racked_service("web", 3)], {"web": "abc"})
    assert failing_losses(snapshot) == dict.fromkeys("abc", "stuck")


def test_only_the_rules_and_the_solvers_table_name_a_rule():
    root = Path(serviced_sched.__file__).parent
    pattern = re.compile(rf"\b({'|'.join(rule.__name__ for rule in RULES)})\b")
    naming = [path for path in root.rglob("*.py") if pattern.search(path.read_text())]
    outside = [path for path in naming if path.parent != root / "placement/rules"]
    assert outside == [root / "analysis/solver/constraints.py"]
