"""Standby pairs, with the real leader and workers."""

import json
import random
from collections import Counter

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.assignment import primary_of
from serviced_sched.operations.listings.views import Views
from serviced_sched.operations.plan import outcome_report
from serviced_sched.planning.planner import plan
from tests.support.builders import G, host


def paired(name="db", gigabytes=4, **keys):
    return {"name": name, "memory": f"{gigabytes}G", "standby": True} | keys


def pairs(sim, name="db"):
    """Returns the primary's host and the standby's host for each index."""
    assignments = [
        each for each in sim.snapshot().assignments() if each.service == f"default.{name}"
    ]
    standbys = {each.index: each.host for each in assignments if each.goal == "standby"}
    running = sorted((each.index, each.host) for each in assignments if each.goal == "run")
    return [(primary, standbys.get(index)) for index, primary in running]


def reserved_gigabytes(sim):
    rows = Views(sim.snapshot()).hosts()
    return {row["name"]: row["held_for_standbys"]["memory"] // G for row in rows}


def lose_host(sim, name):
    sim.kill_agent(name)
    sim.run(80, tick=10)


@pytest.fixture
def pair(sim):
    sim.apply(paired())
    sim.run(12)
    assert pairs(sim) == [("a", "b")]
    return sim


def test_the_standby_has_the_image_and_the_room_and_runs_nothing(pair):
    assert pair.placed("db") == [(0, "a")]
    assert [name for name in "abc" if "db" in pair.runtimes[name].images] == ["a", "b"]
    assert reserved_gigabytes(pair) == {"a": 0, "b": 4, "c": 0}
    shown = {(row["host"], row["state"], bool(row["container"])) for row in pair.ps("db")}
    assert shown == {("a", "running", True), ("b", "standby", False)}
    summary = pair.services()["db"]
    assert (summary["wanted"], summary["ready"], summary["settled"]) == (1, 1, True)

    pair.apply({"name": "other", "memory": "5G", "host": "b"})
    pair.run()
    assert "it holds 4G for standbys" in pair.ps("other")[0]["reason"]


def test_a_pair_is_placed_together_or_not_at_all(simulate):
    sim = simulate(["a", host("b", memory=2 * G)])
    sim.apply(paired())
    sim.run()
    assert not list(sim.snapshot().assignments())
    assert "no host could be its standby" in sim.ps("db")[0]["reason"]
    sim.add_host(host("c"))
    sim.run()
    assert pairs(sim) == [("a", "c")]


def test_a_primary_and_its_standby_are_in_different_zones_or_else_racks(simulate):
    places = {"a": "11", "b": "11", "c": "12", "d": "23"}
    sim = simulate([host(n, labels={"zone": z, "rack": r}) for n, (z, r) in places.items()])
    sim.apply(paired())
    sim.run()
    assert pairs(sim) == [("a", "d")]
    lose_host(sim, "d")
    assert pairs(sim) == [("a", "c")]


@pytest.fixture
def sharing(simulate):
    """A cluster in which the primaries on a and b both have their standby on c."""
    sim = simulate()
    sim.apply(paired("one", 6), paired("two", 6, requires="name != c"))
    sim.apply(paired("one", 6, requires="name != b"), paired("two", 6, requires="name != a"))
    sim.run(12)
    sim.apply(paired("one", 6), paired("two", 6))
    sim.run()
    assert (pairs(sim, "one"), pairs(sim, "two")) == ([("a", "c")], [("b", "c")])
    return sim


def test_standbys_of_different_primaries_share_room(sharing):
    assert reserved_gigabytes(sharing)["c"] == 6


def test_standbys_of_one_primary_do_not_share_room(simulate):
    sim = simulate([host("a", memory=16 * G), "b"])
    sim.apply(paired(gigabytes=3, instances=3, strategy="pack", requires="name = a or name = b"))
    sim.run()
    pair_counts = Counter(pairs(sim))
    assert reserved_gigabytes(sim) == {
        "a": 3 * pair_counts["b", "a"],
        "b": 3 * pair_counts["a", "b"],
    }
    assert pair_counts.total() == 2


@pytest.mark.parametrize("new_leader", [True, False])
def test_a_standby_whose_shared_room_was_taken_finds_another_host(sharing, new_leader):
    lose_host(sharing, "a")
    if new_leader:
        sharing.change_leader()
    sharing.run()
    assert "it needs a new standby" in sharing.ps("two")[0]["reason"]
    sharing.add_host(host("d"))
    sharing.run()
    assert (pairs(sharing, "one"), pairs(sharing, "two")) == ([("c", "d")], [("b", "d")])


def test_the_standby_takes_over_and_a_new_one_is_chosen(pair):
    pair.kill_agent("a")
    pair.run(30, tick=10)
    assert pairs(pair) == [("a", "b")]
    pair.apply({"name": "eager", "memory": "5G", "host": "b", "priority": 9})
    pair.run(50, tick=10)
    assert pairs(pair) == [("b", "c")]
    pair.start_agent("a")
    pair.run()
    assert (pair.placed("db"), pairs(pair)) == ([(0, "b")], [("b", "c")])


def test_a_lost_standby_is_replaced_and_the_primary_keeps_running(pair):
    before = pair.containers("db")
    lose_host(pair, "b")
    assert pairs(pair) == [("a", "c")]
    lose_host(pair, "c")
    assert (pairs(pair), pair.containers("db")) == ([("a", None)], before)
    assert "it needs a standby" in pair.ps("db")[0]["reason"]


def test_an_instance_that_loses_both_hosts_is_placed_like_any_other(pair):
    pair.operator.configure({"brake-hosts": 0})
    pair.kill_agent("b")
    lose_host(pair, "a")
    assert pairs(pair) == [("c", None)]


@pytest.mark.parametrize("order", ["start-first", "stop-first"])
def test_an_update_reaches_the_standby(pair, order):
    pair.apply(paired(image="db2", update_config={"order": order}))
    pair.run(30)
    ((primary, standby_host),) = pairs(pair)
    assert primary != standby_host
    assert "db2" in pair.runtimes[standby_host].images
    assert pair.services()["db"]["settled"]


def test_standbys_follow_the_count_the_state_and_the_standby_setting(pair):
    def standbys_after(*_):
        pair.run(12)
        return sum(assignment.goal == "standby" for assignment in pair.snapshot().assignments())

    assert standbys_after(pair.operator.scale("db", 2)) == 2
    assert standbys_after(pair.operator.scale("db", 1)) == 1
    assert standbys_after(pair.operator.command("stop", ["db"])) == 0
    assert standbys_after(pair.operator.command("start", ["db"])) == 1
    assert standbys_after(pair.apply(paired(standby=False))) == 0
    assert standbys_after(pair.apply(paired())) == 1
    assert standbys_after(pair.operator.command("remove", ["db"])) == 0
    assert not pair.snapshot().services


@pytest.mark.parametrize("name", "ab")
def test_draining_either_host_leaves_a_pair_on_the_others(pair, name):
    pair.operator.drain(name, ignore_soft=False, dry_run=False)
    pair.run(30)
    assert set(*pairs(pair)) == set("abc") - {name}
    assert not pair.snapshot().open_jobs()


@pytest.mark.parametrize("target", "bc")
def test_a_rescheduled_primary_is_paired_again(pair, target):
    pair.operator.reschedule("db", 0, target, dry_run=False)
    pair.run(30)
    (standby,) = (each for each in pair.snapshot().assignments() if each.goal == "standby")
    assert pair.placed("db") == [(0, target)]
    assert primary_of(standby) == target != standby.host


def test_a_standby_leaves_a_host_that_another_instance_has_filled(simulate):
    sim = simulate()
    sim.apply(paired(gigabytes=1, instances=2, max_per_host=1))
    sim.run()
    assert pairs(sim) == [("a", "c"), ("b", "c")]


@pytest.mark.parametrize(("shared", "disposable"), [(True, False), (False, True), (False, False)])
def test_a_standby_must_reach_the_disk_unless_that_is_disposable(sim, shared, disposable):
    volumes = [{"source": "data", "target": "/data", "size": "6G"}]
    store = {"name": "disk", "path": "/mnt", "size": "10G", "shared": shared}
    # By default the only writer of a shared disk waits for its lost host.
    policy = {"disposable_data": disposable, "on_disconnect": "replace"}
    sim.apply(paired(volumes=volumes, **policy), datastores=[store])
    sim.run(12)
    if shared or disposable:
        assert pairs(sim) == [("a", "b")]
        lose_host(sim, "a")
        assert pairs(sim) == [("b", "c")]
    else:
        assert pairs(sim) == []
        assert "cannot reach volume data" in sim.ps("db")[0]["reason"]


def test_a_snapshot_and_a_plan_keep_the_pair(pair, tmp_path):
    file = tmp_path / "cluster.json"
    file.write_text(json.dumps(snapshot_document(pair.snapshot(), pair.now)))
    snapshot, now, _ = load_snapshot(file)
    report = outcome_report(preview(snapshot, now))
    assert report["actions"] == []
    assert [(row["host"], row["standby"]) for row in report["placements"]] == [("a", "b")]
    assert [row["held_for_standbys"]["memory"] for row in Views(snapshot).hosts()] == [0, 4 * G, 0]


def random_event(sim, rng):
    number, name = rng.randrange(5), rng.choice("abcde")
    match rng.randrange(9):
        case 0 if name in sim.workers:
            sim.kill_agent(name)
        case 1:
            sim.start_agent(name)
        case 2:
            sim.change_leader()
        case 3:
            sim.operator.drain(name, ignore_soft=False, dry_run=False)
        case 4:
            sim.operator.uncordon(name)
        case _:
            keys = {"instances": rng.randrange(4), "image": f"v{rng.randrange(2)}"}
            sim.apply(paired(f"s{number}", 1 + number % 3, standby=number > 0, **keys))
    sim.run(0)
    sim.run(120, tick=30)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 25))]
)
def test_every_standby_has_room_to_take_over_or_a_reason_says_why_not(simulate, seed):
    sim, rng = simulate("abcde"), random.Random(seed)
    for _ in range(25):
        random_event(sim, rng)
        snapshot, needed = sim.snapshot(), Counter()
        assignments = [
            each for each in snapshot.assignments() if snapshot.hosts[each.host].reachable
        ]
        size = {key: service.memory for key, service in snapshot.services.items()}
        waiting = snapshot.waiting.items()
        explained = {
            (k, i) for k, own in waiting for w in own for i in w.indexes() if "standby" in w.reason
        }
        paired_slots = {
            (each.service, each.index): each.host for each in assignments if each.goal == "standby"
        }
        for assignment in (assignment for assignment in assignments if assignment.goal == "run"):
            slot = assignment.service, assignment.index
            if snapshot.services[assignment.service].standby and slot not in explained:
                assert paired_slots[slot] != assignment.host
                needed[paired_slots[slot], assignment.host] += size[assignment.service]
        for (name, _), amount in needed.items():
            used = sum(
                size[each.service] for each in assignments if each.host == name and each.takes_room
            )
            assert used + amount <= 8 * G
        assert plan(snapshot, sim.now).actions == []
