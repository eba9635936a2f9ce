from collections import Counter

from serviced_sched.analysis.preview import preview
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.service import Spread
from serviced_sched.model.task import Task
from tests.support.builders import G, cluster, host, reasons, redefine, service, spread, where

HARD, SOFT = (Spread("zone", 1),), (Spread("zone"),)


def zoned_hosts(names, **fields):
    return [host(name, labels={"zone": name[0], "rack": name}, **fields) for name in names.split()]


def counts_by_zone(snapshot):
    return Counter(name[0] for name in where(snapshot, "web").values())


def outcome(*arguments, **keywords):
    return preview(cluster(*arguments, **keywords), 0).outcome


def test_zones_are_evened_out_first_and_then_their_racks():
    web = service("web", 8, strategy="pack", spread=(*SOFT, Spread("rack")))
    assert spread(outcome(zoned_hosts("x1 x2 y1"), [web]), "web") == {"x1": 2, "x2": 2, "y1": 4}


def test_a_full_zone_limits_a_hard_spread_but_not_a_soft_one():
    hosts = zoned_hosts("x1") + zoned_hosts("y1", memory=G)
    assert counts_by_zone(outcome(hosts, [service("web", 5, spread=SOFT)])) == {"x": 4, "y": 1}
    result = outcome(hosts, [service("web", 5, spread=HARD)])
    assert counts_by_zone(result) == {"x": 2, "y": 1}
    assert "3 instances while another has 1, and max_skew is 1" in reasons(result, "web")[4]


def test_zones_that_are_down_burst_or_ruled_out_do_not_count_for_the_skew():
    hosts = (
        zoned_hosts("x1 w1")
        + zoned_hosts("y1", unreachable_since=0)
        + zoned_hosts("z1", burst=True)
    )
    assert counts_by_zone(
        outcome(hosts, [service("web", 3, spread=HARD, requires="zone != w")])
    ) == {"x": 3}


def test_a_hard_spread_refuses_a_host_without_the_label():
    result = outcome("a", [service("web", spread=HARD)])
    assert reasons(result, "web") == {0: "a has no label zone to spread over"}


def test_scaling_down_keeps_one_in_each_zone_and_stops_the_unhealthy_instance():
    placed = ["x1", "x2", "x1", "y1", "y2", "y1", "z1", "z2", "z1"]
    web = service("web", 3, spread=SOFT)
    snapshot = cluster(zoned_hosts("x1 x2 y1 y2 z1 z2"), [web], {"web": placed})
    snapshot.reports["x1"].assignments[1] = AssignmentReport(phase="running", health="unhealthy")
    result = preview(snapshot, 0)
    assert [action.kind for action in result.actions] == ["stop"] * 6
    assert where(result.outcome, "web") == {1: "x2", 3: "y1", 6: "z1"}


def test_a_slot_that_is_being_replaced_counts_once():
    web = service("web", 4, spread=HARD, change_options=("restartAllOnInstanceChanged",))
    result = preview(cluster(zoned_hosts("x1 y1"), [web], {"web": ["x1", "x1", "y1"]}), 0)
    steps = [(action.kind, action.host) for action in result.actions]
    assert steps == [("replace", "x1"), ("replace", "x1"), ("replace", "y1"), ("start", "y1")]


def test_an_update_fixes_a_skew_if_there_is_room_and_otherwise_stays_in_place():
    for memory, expected in ((8 * G, {"x": 2, "y": 1}), (G // 2, {"x": 3})):
        hosts = zoned_hosts("x1") + zoned_hosts("y1", memory=memory)
        snapshot = cluster(hosts, [service("web", 3, spread=HARD)], {"web": ["x1"] * 3})
        redefine(snapshot, "web", task=Task(image="web2"))
        result = preview(snapshot, 0)
        assert (len(result.actions), counts_by_zone(result.outcome)) == (3, expected)
