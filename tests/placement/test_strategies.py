import dataclasses
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serviced_sched.analysis.preview import preview
from serviced_sched.model.host import Pool
from serviced_sched.model.task import Port, Task
from serviced_sched.placement import select, strategy_runner
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.strategies import Strategy, find_strategy
from tests.support.builders import G, cluster, host, reasons, service, spread, where

BUILT_IN = ["balance", "pack", "prefer-separate", "require-separate"]


def outcome(*arguments, **keywords):
    return preview(cluster(*arguments, **keywords), 0).outcome


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("balance", "bbab"),
        ("pack", "aaaa"),
        ("prefer-separate", "baba"),
        ("require-separate", "ba"),
    ],
)
def test_each_strategy_places_in_its_own_way(strategy, expected):
    services = [service("old", 2), service("web", 4, strategy=strategy)]
    placed = where(outcome("ab", services, {"old": "aa"}), "web")
    assert "".join(placed.values()) == expected


def test_ties_go_to_the_lowest_host_name():
    assert where(outcome("cba", [service("web", 2)]), "web") == {0: "a", 1: "b"}


def test_a_pool_gives_the_default_strategy_and_a_service_may_override_it():
    services = [service("plain", 2), service("apart", 2, strategy="require-separate")]
    result = outcome("ab", services, pools=[Pool("default", strategy="pack")])
    assert (spread(result, "plain"), spread(result, "apart")) == ({"a": 2}, {"a": 1, "b": 1})


@pytest.mark.parametrize("strategy", ["balance", "prefer-separate", "require-separate"])
def test_services_that_reserve_nothing_still_spread(strategy):
    services = [service(f"s{number}", memory=0, strategy=strategy) for number in range(6)]
    result = outcome("abc", services)
    assert [len(document.assignments) for document in result.host_assignments.values()] == [2, 2, 2]


@st.composite
def clusters(draw):
    cpus, sizes = (
        st.sampled_from([0, 5, 250, 1000, 3333]),
        st.sampled_from([0, 1, G // 3, G, 5 * G]),
    )
    names = draw(st.lists(st.sampled_from("abcdefgh"), min_size=1, unique=True))
    hosts = [
        host(name, cpu=draw(cpus) * 4, memory=draw(sizes) * 4, reserve_cpu=draw(st.integers(0, 7)))
        for name in names
    ]
    ports = draw(st.sampled_from([(), (), (), (Port(80, 80),)]))
    services = [
        service("old", cpu=draw(cpus), memory=draw(sizes)),
        service(
            "new",
            task=Task(image="new", ports=ports),
            cpu=draw(cpus),
            memory=draw(sizes),
            oversubscribe=draw(st.booleans()),
        ),
    ]
    placed = {each.name: draw(st.lists(st.sampled_from(names), max_size=8)) for each in services}
    pool = Pool("default", cpu_overcommit=draw(st.sampled_from([1, 1.7, 4])))
    return cluster(hosts, services, placed, [pool])


@pytest.mark.parametrize("name", BUILT_IN)
@settings(max_examples=200)
@given(snapshot=clusters(), count=st.integers(1, 25))
def test_rank_and_select_host_pick_the_same_hosts(name, snapshot, count):
    ledger, new = Ledger(snapshot), snapshot.services["default.new"]
    both = find_strategy(name)
    assert both.rank

    def picks(strategy):
        return list(
            strategy_runner.pick_hosts(
                strategy, ledger, new, ledger.room(PlacementRequest(new)), count
            )
        )

    assert picks(both) == picks(Strategy(select_host=both.select_host))


@pytest.fixture
def place_with(monkeypatch):
    """Returns a function that places three `web` instances with a plug-in, then another service."""

    def place(plugin, hosts="ab"):
        def find(name):
            return Strategy.of(plugin) if name == "mine" else find_strategy(name)

        monkeypatch.setattr(select, "find_strategy", find)
        result = outcome(hosts, [service("web", 3, strategy="mine"), service("other", 2)])
        assert len(where(result, "other")) == 2
        return result

    return place


def last_host(service, hosts):
    return hosts[-1]


class LastHost:
    def select_host(self, service, hosts):
        return hosts[-1].host_id


@pytest.mark.parametrize(
    "plugin", [last_host, LastHost, LastHost(), SimpleNamespace(select_host=last_host)]
)
def test_a_strategy_may_be_a_function_a_class_an_instance_or_a_module(place_with, plugin):
    assert spread(place_with(plugin), "web") == {"b": 3}


def test_a_strategy_sees_its_earlier_picks_and_only_hosts_with_room(place_with):
    seen = []

    def select_host(service, hosts):
        seen.append({host.host_id: len(host.running_services) for host in hosts})
        return hosts[0]

    place_with(select_host, [host("a", memory=2 * G), host("b")])
    assert seen == [{"a": 0, "b": 0}, {"a": 1, "b": 0}, {"b": 0}]


def test_a_strategy_may_decide_a_whole_batch(place_with):
    plugin = SimpleNamespace(select_hosts=lambda service, hosts, count: ["b", "a", "b"][:count])
    assert where(place_with(plugin), "web") == {0: "b", 1: "a", 2: "b"}


def test_a_batch_cannot_overfill_a_host(place_with):
    plugin = SimpleNamespace(select_hosts=lambda service, hosts, count: ["a"] * count)
    result = place_with(plugin, [host("a", memory=2 * G), host("b")])
    assert spread(result, "web") == {"a": 2}
    assert "returned 'a'" in reasons(result, "web")[2]


def clear_the_hosts(service, hosts):
    hosts.clear()


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (lambda service, hosts: 1 / 0, "strategy mine raised ZeroDivisionError"),
        (lambda service, hosts: sys.exit(3), "strategy mine raised SystemExit"),
        (lambda service, hosts: "nowhere", "strategy mine returned 'nowhere'"),
        (lambda service, hosts: hosts, "strategy mine returned ["),
        (lambda s, hosts: dataclasses.replace(hosts[0], host_id="z"), "strategy mine returned 'z'"),
        (lambda s, hosts: setattr(hosts[0], "total_memory", 0), "strategy mine raised Frozen"),
        (clear_the_hosts, "strategy mine accepts none of the hosts that have room"),
        (
            SimpleNamespace(rank=lambda service, load: ([1, 2, 3],)),
            "strategy mine raised ValueError",
        ),
    ],
)
def test_a_bad_strategy_leaves_only_its_own_service_pending(place_with, plugin, reason):
    result = place_with(plugin)
    assert where(result, "web") == {}
    assert reasons(result, "web")[0].startswith(reason)
    assert spread(result, "other") == {"a": 1, "b": 1}


def test_a_strategy_that_is_not_installed_leaves_its_service_pending():
    result = outcome("a", [service("web", strategy="balanse")])
    assert reasons(result, "web") == {
        0: "no strategy named 'balanse' is installed; did you mean balance?"
    }
