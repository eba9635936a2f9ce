"""Checks previews of random clusters with a checker that shares no code with the rules."""

import random

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.placement import ledger, rules
from serviced_sched.placement.rules.affinity import AffinityRule, AntiAffinityRule
from serviced_sched.placement.rules.capacity import (
    CpuRule,
    InstanceCeilingRule,
    MaxPerHostRule,
    MemoryRule,
    SizePolicyRule,
)
from serviced_sched.placement.rules.devices import DeviceRule
from serviced_sched.placement.rules.eligibility import (
    BurstRule,
    PinRule,
    PoolRule,
    ReachableRule,
    RequiresRule,
    RuntimeOfferedRule,
)
from serviced_sched.placement.rules.network import AddressRule, NetworkUpRule
from serviced_sched.placement.rules.ports import PortRule
from serviced_sched.placement.rules.spread import SpreadRule
from serviced_sched.placement.rules.storage import StorageRule
from serviced_sched.planning.planner import plan
from tests.support.checker import Checker, Instance
from tests.support.random_clusters import MEANINGS, networked_cluster, random_cluster


def find_faults(seed, make=random_cluster):
    before = make(random.Random(seed))
    result, checker = preview(before, 0), Checker(before, MEANINGS)
    not_lost = [
        assignment
        for assignment in result.outcome.assignments()
        if not before.is_lost(assignment.host)
    ]
    assignments = {(assignment.service, assignment.index): assignment for assignment in not_lost}
    placed = {
        (assignment.service, assignment.index, assignment.host): assignment
        for assignment in result.outcome.assignments()
    }
    for action in result.actions:
        assert action.kind == "start"
        new = Instance.of(placed[action.service, action.index, action.host])
        yield from ((rule, new) for rule in checker.broken(new))
        checker.add(new)

    started = {action.service for action in result.actions}
    for key, service in before.services.items():
        pending = [index for index in range(service.instances) if (key, index) not in assignments]
        explained = [i for entry in result.outcome.waiting[key] for i in entry.indexes()]
        if sorted(explained) != pending:
            yield "unexplained", key
        if not service.gang:
            yield from (("could fit", key) for index in pending if checker.places(service, index))
        elif pending and key in started:
            yield "split gang", key
        elif pending and checker.all_fit(service, pending):
            yield "gang could fit", key
    yield from (("changes again", action) for action in plan(result.outcome, 0).actions)


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_no_rule_is_broken_and_no_pending_instance_could_fit(first):
    assert [(seed, f) for seed in range(first, first + 50) for f in find_faults(seed)] == []


@pytest.mark.parametrize(
    ("rule", "expected_fault"),
    [
        (PinRule, "scope"),
        (PoolRule, "scope"),
        (RuntimeOfferedRule, "scope"),
        (ReachableRule, "scope"),
        (SizePolicyRule, "size"),
        (BurstRule, "burst"),
        (RequiresRule, "requires"),
        (PortRule, "ports"),
        (DeviceRule, "devices"),
        (StorageRule, "storage"),
        (MemoryRule, "memory"),
        (CpuRule, "cpu"),
        (InstanceCeilingRule, "ceiling"),
        (MaxPerHostRule, "max_per_host"),
        (AntiAffinityRule, "anti_affinity"),
        (AffinityRule, "affinity"),
        (SpreadRule, "spread"),
    ],
)
def test_the_checker_notices_a_rule_that_is_switched_off(monkeypatch, rule, expected_fault):
    off = type("Off", (rule,), {"room": lambda *_: None})
    monkeypatch.setattr(ledger, "RULES", [off if r is rule else r for r in rules.RULES])
    assert any(found == expected_fault for seed in range(300) for found, _ in find_faults(seed))


def test_network_rules_are_obeyed_and_no_pending_instance_could_fit():
    assert [(seed, f) for seed in range(100) for f in find_faults(seed, networked_cluster)] == []


@pytest.mark.parametrize(
    ("rule", "expected_fault"), [(AddressRule, "address"), (NetworkUpRule, "network")]
)
def test_the_checker_notices_a_network_rule_that_is_switched_off(monkeypatch, rule, expected_fault):
    off = type("Off", (rule,), {"room": lambda *_: None})
    monkeypatch.setattr(ledger, "RULES", [off if r is rule else r for r in rules.RULES])
    found = (name for seed in range(100) for name, _ in find_faults(seed, networked_cluster))
    assert expected_fault in found
