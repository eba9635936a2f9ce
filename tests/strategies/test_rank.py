import random

import pytest
from msgspec.structs import replace

from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import choose
from serviced_sched.placement.strategies import why_unusable
from tests.support.builders import G, cluster, host, service


def chosen_hosts(hosts, count, by=None, old="", loads=None, **fields):
    """Returns the hosts of `count` new instances, in order.

    `old` lists the hosts of other instances, of 1G each, that are running already.
    """
    web = service("web", strategy="rank", strategy_options={"by": by} if by else {}, **fields)
    snapshot = cluster(hosts, [service("old", len(old)), web], {"old": old})
    for name, load in (loads or {}).items():
        snapshot.reports[name] = replace(snapshot.reports[name], load=load)
    choice = choose(Ledger(snapshot), PlacementRequest(snapshot.services[web.key]), count)
    assert not choice.failure
    return "".join(choice.hosts)


def test_the_default_is_striping_and_ties_go_to_the_first_name():
    assert chosen_hosts("abc", 6, old="aab") == "cbcabc"


def test_packing_fills_the_host_with_most_instances_first():
    assert chosen_hosts("abc", 8, "packing", old="bbc") == "bbbbbbcc"


def test_fixed_follows_the_priority_label():
    priorities = {"a": {}, "b": {"priority": "9"}, "c": {"priority": "10"}}
    hosts = [host(name, memory=2 * G, labels=labels) for name, labels in priorities.items()]
    assert chosen_hosts(hosts, 7, "fixed") == "ccbbaa"


def test_load_aware_counts_measured_load_and_what_it_has_just_placed():
    assert chosen_hosts("ab", 4, "load-aware", loads={"a": 0.55, "b": 0.25}, cpu=1000) == "bbba"


def test_an_expression_is_evaluated_again_after_each_instance():
    assert chosen_hosts([host("a"), host("b", memory=10 * G)], 5, "free_memory / 1G") == "bbaba"


@pytest.mark.parametrize("by", ["packing", "fixed", "instances * 2"])
def test_oversubscribing_takes_hosts_that_fit_and_then_the_least_overfull(by):
    assert chosen_hosts("ab", 8, by, memory=4 * G, oversubscribe=True) == "aabbabab"


@pytest.mark.parametrize(
    ("preset", "expression"),
    [("striping", "0 - instances"), ("packing", "0 + instances"), ("fixed", "0 + priority")],
)
def test_a_presets_batches_equal_picking_one_at_a_time(preset, expression):
    rng = random.Random(preset)
    for _ in range(20):
        hosts = [
            host(name, memory=rng.randint(1, 6) * G, labels={"priority": rng.choice("123")})
            for name in "abcd"
        ]
        old, count = rng.choices("abcd", k=4), rng.randint(1, 14)
        assert chosen_hosts(hosts, count, preset, old) == chosen_hosts(
            hosts, count, expression, old
        )


def test_options_are_checked():
    assert why_unusable("rank", {"by": "load-aware"}) is None
    assert "takes only 'by'" in why_unusable("rank", {"rank": "packing"})
    assert why_unusable("rank", {"by": "free_cpu *"}).endswith("^")
