"""What `rebalance --move-data` chooses. Unless stated, two equal hosts share the load unevenly."""

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.rebalance.rebalance import WantedMove, check_moves, rebalance
from serviced_sched.model.errors import Stale
from serviced_sched.model.report import SETTLED
from serviced_sched.model.service import Affinity
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task, Volume
from tests.support.builders import G, cluster, host, service
from tests.support.moving_data import with_sizes

M, T = G // 1024, G * 1024


def db(name, *volumes, instances=1, size=0, **fields):
    mounts = tuple(Volume("volume", each, f"/{each}", size=size) for each in volumes or [name])
    return service(name, instances, Task(image=name, volumes=mounts), **fields)


def on_a(*services, hosts="ab", **sizes):
    return with_sizes(
        cluster(hosts, services, {s.name: "a" * s.instances for s in services}), sizes
    )


def moves(snapshot, *max_moves, **options):
    plan = rebalance(snapshot, 0, *max_moves, move_data=True, **options)
    return sorted((move.service.removeprefix("default."), move.target) for move in plan.moves)


def test_data_moves_only_if_that_is_asked_for():
    snapshot = on_a(db("x"), db("y"), x=G, y=2 * G)
    assert rebalance(snapshot, 0).moves == ()
    plan = rebalance(snapshot, 0, move_data=True)
    [copy] = plan.copies
    assert (copy.previous_host, copy.host, [v.name for v in copy.volumes]) == ("a", "b", ["x"])
    assert (plan.data_size, plan.warnings) == (G, [])


@pytest.mark.parametrize("unit", [1024, pytest.param(G, marks=pytest.mark.full)])
def test_of_equally_good_moves_those_with_the_least_data_win(unit):
    sizes = {f"s{n}": (n * 7 % 24 + 1) * unit for n in range(24)}
    hosts = [host(name, memory=32 * G) for name in "ab"]
    moved = moves(on_a(*map(db, sizes), hosts=hosts, **sizes))
    assert sorted(sizes[name] // unit for name, _ in moved) == list(range(1, 13))


def test_an_instance_without_data_moves_rather_than_one_with_an_empty_volume():
    assert moves(on_a(db("a"), service("web"), db("z"), a=0, z=0)) == [("web", "b")]


@pytest.mark.parametrize(("size", "count"), [(370 * G, 1), (410 * G, 0)])
def test_a_large_copy_needs_a_gain_that_is_worth_it(size, count):
    """This is the manual's example."""
    hosts = [host(name, memory=10 * G, cpu=10_000) for name in "ab"]
    services = db("x", cpu=1000), db("pinned", cpu=5000, memory=5 * G, host="a")
    assert len(moves(on_a(*services, hosts=hosts, x=size, pinned=0))) == count


def test_unmeasured_data_moves_last_and_with_a_warning():
    assert moves(on_a(db("x"), db("y"), y=50 * G)) == [("y", "b")]
    [warning] = rebalance(on_a(db("x"), db("y")), 0, move_data=True).warnings
    assert warning.startswith("the size of volume x is not known yet")


@pytest.mark.parametrize("small", "xy")
def test_a_broken_rule_is_fixed_whatever_the_size_by_moving_the_least_data(small):
    sizes = {"x": 9 * T, "y": 9 * T} | {small: 8 * T}
    assert moves(on_a(db("x", memory=5 * G), db("y", memory=5 * G), **sizes)) == [(small, "b")]


def test_instances_that_share_data_move_together_and_each_counts_as_a_move():
    services = db("x", "one"), db("y", "one", "two"), db("z", "two"), db("big", memory=3 * G)
    snapshot = on_a(*services, one=M, two=M, big=100 * G)
    assert moves(snapshot) == moves(snapshot, 3) == [("x", "b"), ("y", "b"), ("z", "b")]
    assert moves(snapshot, 2) == [("big", "b")]
    assert len(rebalance(snapshot, 0, move_data=True).copies) == 1


def test_a_group_goes_to_a_host_that_suits_every_member():
    services = db("x", "one", memory=2 * G), db("y", "one", requires="name in (a, h)")
    snapshot = on_a(*services, service("web", host="a"), hosts="abcdefgh", one=M)
    assert moves(snapshot) == [("x", "h"), ("y", "h")]


def test_a_member_may_have_an_affinity_for_a_smaller_one():
    app = db("app", "one", memory=2 * G, affinity=(Affinity("store"),))
    snapshot = on_a(app, db("store", "one"), service("web", host="a"), one=M)
    assert moves(snapshot) == [("app", "b"), ("store", "b")]


@pytest.mark.parametrize(
    "partner",
    [
        db("y", "one", host="a"),
        db("y", "one", movable=False),
        db("y", "one", strategy="pack"),
        db("y", "one", min_available=1),
        db("y", "one", state="paused"),
        db("y", "one", instances=0, movable=False),
        service("y", task=Task(volumes=(*db("one").task.volumes, Volume("bind", "/srv", "/s")))),
    ],
)
def test_a_group_stays_if_one_member_must(partner):
    def moved_with(other):
        services = db("x", "one"), replace(other, instances=1), service("web", 2, host="a")
        snapshot = on_a(*services, one=M)
        if not other.instances:  # It has left only its name in the volume's record.
            document = snapshot.host_assignments["a"]
            kept = tuple(each for each in document.assignments if each.service != other.key)
            snapshot.host_assignments["a"] = replace(document, assignments=kept)
        return moves(snapshot)

    assert moved_with(db("y", "one", instances=partner.instances)) != []
    assert moved_with(partner) == []


def test_a_completed_partner_moves_too_and_reserves_nothing_on_its_new_host():
    setup = db("setup", "one", completes=True)
    snapshot = on_a(db("x", "one"), setup, service("web", host="a"), one=M)
    snapshot.reports["a"].assignments[2] = replace(SETTLED["run"], phase="completed")
    plan = rebalance(snapshot, 0, move_data=True)
    assert [move.service for move in plan.moves] == ["default.x", "default.setup"]
    assert [term.amount for term in plan.after] == [0, 0]


def test_the_moves_of_a_plan_share_their_targets_free_space():
    snapshot = on_a(*map(db, "uvwxyz"), **dict.fromkeys("uvwxyz", 10 * G))
    counts = [len(moves(with_sizes(snapshot, {}, b=free * G))) for free in (11, 21, 22, 99)]
    assert counts == [0, 1, 2, 3]


def test_two_disks_swap_hosts_only_if_both_datastores_have_room():
    memory = {"x": 4, "y": 4, "z": 3, "w": 3}
    services = [db(name, size=4 * G, memory=size * G) for name, size in memory.items()]
    hosts, counts = [host(name, memory=16 * G) for name in "ab"], []
    for size in 11, 12:
        snapshot = cluster(hosts, services, {"x": "a", "y": "a", "z": "b", "w": "b"})
        snapshot.datastores["ssd"] = Datastore("ssd", "/ssd", size * G)
        counts.append(len(moves(with_sizes(snapshot, dict.fromkeys("xyzw", M)))))
    assert counts == [0, 2]


def test_a_disk_on_a_shared_datastore_moves_without_a_copy():
    snapshot = cluster("ab", [db("x", instances=2, size=G)], {"x": "aa"})
    snapshot.datastores["nfs"] = Datastore("nfs", "/nfs", 2 * G, shared=True)
    assert rebalance(snapshot, 0).moves == ()
    plan = rebalance(snapshot, 0, move_data=True)
    assert (len(plan.moves), plan.copies) == (1, ())


def test_disposable_data_is_not_lost_for_evenness():
    assert moves(on_a(db("x", disposable_data=True), db("y", disposable_data=True))) == []


@pytest.mark.parametrize("least", "xyz")
def test_consolidating_empties_the_host_with_the_least_data(least):
    services = [db(name, memory=(4 if name == least else 3) * G) for name in "xyz"]
    snapshot = cluster("abc", services, {"x": "a", "y": "b", "z": "c"})
    snapshot = with_sizes(snapshot, dict.fromkeys("xyz", 2 * G) | {least: G})
    assert rebalance(snapshot, 0, consolidate=True).moves == ()
    assert [name for name, _ in moves(snapshot, consolidate=True)] == [least]


def test_consolidating_prefers_more_moves_to_a_copy_but_copies_to_empty_another_host():
    snapshot = cluster("ab", [db("x"), service("web", 3)], {"x": "a", "web": "bbb"})
    for size in 0, M:
        assert moves(with_sizes(snapshot, {"x": size}), consolidate=True) == [("web", "a")] * 3
    snapshot = cluster("ab", [db("x"), db("y")], {"x": "a", "y": "b"})
    assert moves(with_sizes(snapshot, {"x": 9 * T, "y": T}), consolidate=True) == [("y", "a")]


def test_a_host_is_not_emptied_if_its_data_is_too_much_to_copy():
    snapshot = cluster("ab", [db("x"), db("y"), db("z")], {"x": "a", "y": "a", "z": "b"})
    sizes = {"x": 2 * T, "y": 2 * T, "z": 9 * T}
    assert moves(with_sizes(snapshot, sizes), consolidate=True) == [("x", "b"), ("y", "b")]
    larger = with_sizes(snapshot, sizes | {"y": 2 * T + G})
    plan = rebalance(larger, 0, consolidate=True, move_data=True)
    assert plan.moves == ()
    assert plan.warnings == [
        "the data on a, b stays, since emptying a host is worth a copy of at most 4T; "
        "`drain` moves data of any size"
    ]


def test_the_moves_of_a_dry_run_are_accepted_only_with_their_whole_group():
    snapshot = on_a(db("x", "one"), db("y", "one"), hosts="abc", one=M)
    x, y = (WantedMove(f"default.{name}", 0, "a", "b") for name in "xy")
    assert check_moves(snapshot, 0, [x, y], move_data=True).data_size == M
    for wrong in [x], [x, y._replace(target="c")], [x, y, y]:
        with pytest.raises(Stale, match=r"default\.y/0"):
            check_moves(snapshot, 0, wrong, move_data=True)
    with pytest.raises(Stale):
        check_moves(snapshot, 0, [x, y])
