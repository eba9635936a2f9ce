"""Tests the planner's basic decisions: scaling, replacing, lost hosts and start levels."""

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.host import Pool
from serviced_sched.model.task import Port, Task, Volume
from serviced_sched.planning.planner import plan
from tests.support.builders import G, cluster, host, reasons, redefine, service, spread, where

V2 = Task(image="v2")
WITH_DATA = Task(image="db", volumes=(Volume("volume", "data", "/data"),))


def steps(snapshot, now=0):
    return [(a.kind, a.index, a.host) for a in preview(snapshot, now).actions]


def test_planning_leaves_the_snapshot_unchanged_and_is_deterministic():
    snapshot = cluster("abc", [service("web", 5)], {"web": "a"})
    before = snapshot.fork()
    assert plan(snapshot, 5) == plan(snapshot, 5)
    assert preview(snapshot, 5).actions == plan(snapshot, 5).actions
    assert snapshot == before


def test_an_existing_assignment_stays_even_if_it_breaks_a_rule():
    wrong = service("web", 2, memory=6 * G, host="b", strategy="require-separate")
    assert steps(cluster("ab", [wrong], {"web": "aa"})) == []


def test_scaling_up_takes_the_lowest_free_indexes():
    assert steps(cluster("a", [service("web", 4)], {"web": "-a-a"})) == [
        ("start", 0, "a"),
        ("start", 2, "a"),
    ]


def test_scaling_down_stops_the_highest_indexes_and_leaves_gaps():
    snapshot = cluster("a", [service("web", 2)], {"web": "a-aaa"})
    assert steps(snapshot) == [("stop", 4, "a"), ("stop", 3, "a")]


def test_room_that_a_stop_frees_is_used_once_it_is_confirmed():
    snapshot = cluster("a", [service("old", 0, memory=8 * G), service("new")], {"old": "a"})
    assert [action.kind for action in plan(snapshot, 0).actions] == ["stop"]
    assert where(preview(snapshot, 0).outcome, "new") == {0: "a"}


@pytest.mark.parametrize("change", [{"strategy": "pack"}, {"memory": 2 * G}, {"priority": 9}])
def test_only_a_change_to_the_task_replaces_an_instance(change):
    snapshot = cluster("ab", [service("web", 2)], {"web": "ab"})
    redefine(snapshot, "web", **change)
    assert steps(snapshot) == []


def test_a_replacement_inherits_the_room_and_port_of_the_old_instance():
    ports = (Port(80, 80),)
    snapshot = cluster(
        "ab", [service("web", 2, Task(image="v1", ports=ports), memory=8 * G)], {"web": "ab"}
    )
    redefine(snapshot, "web", task=Task(image="v2", ports=ports))
    assert steps(snapshot) == [("replace", 0, "a"), ("replace", 1, "b")]


def test_a_replacement_moves_when_it_no_longer_fits_on_its_host():
    snapshot = cluster(["a", host("b", memory=16 * G)], [service("web")], {"web": "a"})
    redefine(snapshot, "web", task=V2, memory=12 * G)
    (action,) = preview(snapshot, 0).actions
    assert (action.kind, action.previous_host, action.host) == ("replace", "a", "b")


def test_an_instance_is_not_stopped_for_a_successor_that_fits_nowhere():
    snapshot = cluster("a", [service("web")], {"web": "a"})
    redefine(snapshot, "web", task=V2, memory=9 * G)
    result = preview(snapshot, 0)
    assert result.actions == []
    assert reasons(result.outcome, "web") == {
        0: "cannot be replaced: a lacks 1G of the 9G of memory needed"
    }


def test_restarting_obeys_a_new_pin_and_a_new_strategy():
    snapshot = cluster("ab", [service("pinned"), service("web", 2)], {"pinned": "a", "web": "aa"})
    redefine(snapshot, "pinned", host="b", restarts=1)
    redefine(snapshot, "web", strategy="require-separate", restarts=1)
    result = preview(snapshot, 0).outcome
    assert (where(result, "pinned"), spread(result, "web")) == ({0: "b"}, {"a": 1, "b": 1})


def with_host_a_unreachable(services, placed, others="b", **keywords):
    return cluster([host("a", unreachable_since=100), *others], services, placed, **keywords)


def test_an_unreachable_host_keeps_its_instances_for_the_grace_period():
    snapshot = with_host_a_unreachable(
        [service("web")], {"web": "a"}, pools=[Pool("default", grace=30)]
    )
    assert steps(snapshot, now=129.9) == []
    assert steps(snapshot, now=130) == [("start", 0, "b")]


def test_an_unreachable_host_blocks_no_other_work():
    snapshot = with_host_a_unreachable([service("web", 2), service("new")], {"web": "ab"})
    redefine(snapshot, "web", task=V2, instances=3)
    assert sorted(steps(snapshot, now=101)) == [
        ("replace", 1, "b"),
        ("start", 0, "b"),
        ("start", 2, "b"),
    ]


def test_an_instance_with_a_named_volume_waits_for_its_host():
    result = preview(with_host_a_unreachable([service("db", task=WITH_DATA)], {"db": "a"}), 1000)
    assert result.actions == []
    assert reasons(result.outcome, "db")[0].startswith("its data is on a, but a is unreachable")


def test_disposable_data_and_shared_mounts_do_not_tie_an_instance():
    bound = Task(image="web", volumes=(Volume("bind", "/srv", "/srv", shared=True),))
    services = [service("db", task=WITH_DATA, disposable_data=True), service("web", task=bound)]
    result = preview(with_host_a_unreachable(services, {"db": "a", "web": "a"}), 1000).outcome
    assert (where(result, "db"), where(result, "web")) == ({0: "b"}, {0: "b"})
    (left,) = result.host_assignments["a"].volumes
    assert (left.id.name, left.users) == ("data", ())


def test_scaling_down_stops_a_lost_instance_before_a_live_one():
    assert steps(with_host_a_unreachable([service("web", 1)], {"web": "ab"}), 1000) == [
        ("stop", 0, "a")
    ]


def test_of_two_assignments_in_a_slot_the_one_that_serves_is_kept():
    snapshot = cluster("ab", [service("web")], {"web": "b"})
    (original,) = snapshot.assignments()
    duplicate = replace(original, host="a", since=50)
    snapshot.host_assignments["a"] = HostAssignments(next_serial=2, assignments=(duplicate,))
    assert steps(snapshot) == [("stop", 0, "a")]


def test_instances_of_a_service_whose_record_cannot_be_read_are_left_alone():
    snapshot = cluster("a", [service("web"), service("new")], {"web": "a"})
    del snapshot.services["default.web"]
    assert where(preview(snapshot, 0).outcome, "web") == {0: "a"}


def test_a_per_host_service_wants_one_instance_on_each_eligible_host():
    hosts = ["a", host("b", memory=0), host("c", pool="x"), host("d", runtimes=("process",)), "e"]
    result = preview(cluster(hosts, [service("log", "per-host", strategy="pack")]), 0).outcome
    assert spread(result, "log") == {"a": 1, "e": 1}
    assert list(reasons(result, "log").values()) == ["b lacks 1G of the 1G of memory needed"]


def test_becoming_per_host_keeps_one_instance_where_there_were_several():
    snapshot = cluster("ab", [service("log", "per-host")], {"log": "aa"})
    assert spread(preview(snapshot, 0).outcome, "log") == {"a": 1, "b": 1}


def test_a_per_host_instance_is_not_placed_elsewhere_when_its_host_is_lost():
    result = preview(
        with_host_a_unreachable([service("log", "per-host")], {"log": "ab"}), 1000
    ).outcome
    assert (where(result, "log"), reasons(result, "log")) == ({0: "a", 1: "b"}, {})


ON_CHANGE, ON_ZERO = ("restartAllOnInstanceChanged",), ("restartAllOnInstanceZeroDown",)


def stops_and_starts(snapshot):
    kinds = [kind for kind, _, _ in steps(snapshot, 1000)]
    return tuple(kinds.count(kind) + kinds.count("replace") for kind in ("stop", "start"))


@pytest.mark.parametrize(
    ("options", "instances", "placed", "expected"),
    [
        (ON_CHANGE, 2, "bb", (0, 0)),
        (ON_CHANGE, 3, "bb", (2, 3)),
        (ON_CHANGE, 1, "bb", (2, 1)),
        (ON_CHANGE, 2, "ba", (1, 2)),
        (ON_CHANGE, 9, "bb", (2, 8)),  # They restart only once, although the ninth never fits.
        (ON_ZERO, 2, "ab", (1, 2)),
        (ON_ZERO, 2, "ba", (0, 1)),
        (ON_ZERO + ON_CHANGE, 3, "bb", (0, 1)),
    ],
)
def test_change_options_restart_all_instances(options, instances, placed, expected):
    snapshot = with_host_a_unreachable(
        [service("zk", instances, change_options=options)], {"zk": placed}
    )
    assert stops_and_starts(snapshot) == expected


def test_a_level_that_fits_nowhere_does_not_hold_up_the_next():
    services = [service("db", memory=9 * G, start_level=1), service("web", start_level=2)]
    assert where(preview(cluster("a", services), 0).outcome, "web") == {0: "a"}


def test_an_earlier_level_gets_room_before_a_later_one_that_is_listed_first():
    services = [service("web", memory=5 * G), service("db", memory=5 * G, start_level=1)]
    assert where(preview(cluster("a", services), 0).outcome, "db") == {0: "a"}


def test_levels_order_only_their_own_app():
    services = [service("db", start_level=1, app="other"), service("web", start_level=2)]
    assert len(plan(cluster("a", services), 0).actions) == 2
