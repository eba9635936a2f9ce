"""Pool policy, burst hosts, gangs and dispatch limits."""

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.service import Affinity
from serviced_sched.model.task import Task, Volume
from serviced_sched.planning.planner import Planner, plan
from tests.support.builders import G, cluster, host, reasons, service, spread, where

PER_CYCLE = pytest.mark.parametrize("limit", ["considered_per_cycle", "placed_per_cycle"])


def cluster_with_policy(hosts, services, **policy):
    return cluster(hosts, services, pools=[Pool("default", **policy)])


def outcome(*arguments, **policy):
    return preview(cluster_with_policy(*arguments, **policy), 0).outcome


def test_a_hosts_own_label_overrides_the_label_of_its_pool():
    hosts = [host("a", labels={"tier": "slow"}), "b"]
    result = outcome(hosts, [service("web", 9, requires="tier = fast")], labels={"tier": "fast"})
    assert spread(result, "web") == {"b": 8}
    assert reasons(result, "web")[8].startswith("a does not meet tier = fast")


def test_a_requirement_on_usage_is_checked_again_for_each_instance():
    result = outcome("a", [service("web", 8, requires="free_memory > 5G")])
    assert spread(result, "web") == {"a": 3}


@pytest.mark.parametrize(
    ("fields", "policy", "placed", "reason"),
    [
        ({"memory": 0}, {"default_size": Size(memory=3 * G)}, 2, "lacks 1G of the 3G"),
        ({}, {"min_size": Size(memory=2 * G)}, 0, "takes at least 2G memory, not 1G"),
        ({"cpu": 2000}, {"max_size": Size(cpu=1000)}, 0, "takes at most 1 cpu, not 2"),
        ({}, {"max_instances_per_host": 2}, 2, "is at the limit of 2 instances"),
        ({"max_per_host": 1}, {}, 1, "has 1 instance of this service, and max_per_host is 1"),
    ],
)
def test_sizes_and_counts_are_bounded(fields, policy, placed, reason):
    result = outcome("a", [service("web", 3, **fields)], **policy)
    assert len(where(result, "web")) == placed
    assert reason in reasons(result, "web")[2]


@pytest.mark.parametrize("oversubscribe", [False, True])
def test_a_burst_host_takes_only_the_overflow_of_services_that_allow_it(oversubscribe):
    web = service("web", 10, burst=True, oversubscribe=oversubscribe)
    result = outcome([host("a", burst=True), "b"], [web, service("db")])
    assert spread(result, "web") == {"b": 8, "a": 2}
    assert "a is a burst host" in reasons(result, "db")[0]


def test_a_gang_is_placed_whole_or_not_at_all():
    gangs = [service(name, 2, memory=3 * G, gang=True) for name in ("g1", "g2")]
    result = outcome([host(name, memory=4 * G) for name in "abc"], gangs)
    assert (where(result, "g1"), where(result, "g2")) == ({0: "a", 1: "b"}, {})
    assert reasons(result, "g2")[0].startswith("only 1 of its gang of 2 would fit: ")
    result.hosts["d"] = host("d", memory=4 * G)
    assert where(preview(result, 0).outcome, "g2") == {0: "c", 1: "d"}


def test_a_gang_is_rearranged_when_its_first_member_would_block_the_rest():
    places = {"a": ("x", "1"), "b": ("x", "2"), "c": ("y", "1")}
    hosts = [host(name, labels={"zone": z, "feed": f}) for name, (z, f) in places.items()]
    apart = Affinity("web", per="zone"), Affinity("web", per="feed")
    result = outcome(hosts, [service("web", 2, gang=True, anti_affinity=apart)])
    assert where(result, "web") == {0: "b", 1: "c"}


@PER_CYCLE
def test_a_cycle_stops_at_its_limit_and_a_preview_runs_to_the_end(limit):
    snapshot = cluster_with_policy("ab", [service("web", 3), service("db", 4)], **{limit: 2})
    first = plan(snapshot, 0)
    assert (len(first.actions), first.has_more_work) == (2, True)
    assert len(preview(snapshot, 0).actions) == 7


@PER_CYCLE
def test_services_that_do_not_fit_block_no_others_and_the_cycles_end(limit):
    big = [service(f"big{n}", 5, memory=9 * G) for n in range(3)]
    planner = Planner(cluster_with_policy("a", [*big, service("gang", 3, gang=True)], **{limit: 1}))
    steps = [planner.step(0) for _ in range(8)]
    assert [len(step.actions) for step in steps if step.actions] == [3]
    assert not all(step.has_more_work for step in steps)


@PER_CYCLE
def test_a_slot_whose_data_is_on_a_full_host_does_not_block_its_siblings(limit):
    volume = Volume("volume", "data", "/data", per_instance=True)
    db = service("db", 3, Task(image="db", volumes=(volume,)))
    snapshot = cluster_with_policy([host("a", memory=0), "b"], [db], **{limit: 1})
    snapshot.host_assignments["a"] = replace(
        snapshot.host_assignments["a"], homes=(("default.db", 0),)
    )
    assert where(preview(snapshot, 0).outcome, "db") == {1: "b", 2: "b"}


def test_a_skipped_service_is_tried_again_once_others_have_been_placed():
    web = service("web", requires="instances > 0")
    result = outcome(
        "a", [web, service("db"), service("big", memory=9 * G)], considered_per_cycle=1
    )
    assert where(result, "web") == {0: "a"}
