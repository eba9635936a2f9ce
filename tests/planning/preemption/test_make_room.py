"""Tests the searches for moves and for victims, on snapshots."""

import random
from itertools import combinations

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.assignment import ROOM_PREFIXES
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Affinity
from serviced_sched.model.task import Port, Task, Volume
from serviced_sched.planning.planner import Planner, plan
from serviced_sched.planning.preemption import make_room
from tests.support.builders import G, cluster, host, service, where
from tests.support.operations import explanation
from tests.support.random_clusters import random_cluster

MOVING = [Pool("default", make_room=True)]
PREEMPTING = [Pool("default", preempt=True)]
BOTH = [Pool("default", make_room=True, preempt=True)]
WEB = Task(image="web", ports=(Port(target=80, published=80),))


def hosts(**gigabytes):
    return [host(name, memory=size * G) for name, size in gigabytes.items()]


def sized(name, gigabytes, instances=1, **fields):
    return service(name, instances, memory=gigabytes * G, **fields)


def outcome(snapshot):
    """Returns what `plan` would move and stop, and the final state of the cluster."""
    result = preview(snapshot, 0)
    names = [(a, a.service.removeprefix("default.")) for a in result.actions]
    moves = [(name, a.previous_host, a.host) for a, name in names if a.kind == "replace"]
    return moves, sorted(name for a, name in names if a.kind == "stop"), result.outcome


def fragmented_cluster(pools=(), **fields):
    """Returns a cluster whose free memory is split over two hosts, so `big` fits on neither."""
    services = [sized("x", 2, **fields), sized("y", 2, **fields), sized("big", 3, priority=1)]
    return cluster(hosts(a=4, b=4), services, {"x": "a", "y": "b"}, pools)


def test_a_pool_that_does_not_allow_it_is_only_offered_moves_and_victims():
    assert plan(fragmented_cluster(), 0).actions == []
    report = explanation(fragmented_cluster(), "big", None)
    slot = {"app": "default", "service": "x", "index": 0}
    move = slot | {"from": "a", "to": "b"}
    assert report["make_room"] == {"host": "a", "moves": [move], "allowed": False, "reason": None}
    assert report["preempt"] == {"host": "a", "victims": [slot | {"host": "a"}], "allowed": False}


def test_moving_comes_before_preempting():
    moves, stopped, after = outcome(fragmented_cluster(BOTH))
    assert (moves, stopped, where(after, "big")) == ([("x", "a", "b")], [], {0: "a"})


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"movable": False}, "it has movable: false"),
        ({"task": Task(image="migrate", one_shot=True)}, "it is one-shot, and would run again"),
        (
            {"task": Task(image="db", volumes=(Volume(type="volume", source="d", target="/d"),))},
            "its data is on a",
        ),
    ],
)
def test_an_instance_that_cannot_move_stays_and_is_named_in_the_reason(fields, why):
    snapshot = fragmented_cluster(MOVING, **fields)
    assert plan(snapshot, 0).actions == []
    reason = explanation(snapshot, "big", None)["make_room"]["reason"]
    assert f"default.x/0 cannot move, as {why}" in reason


def test_the_target_of_a_move_is_cleared_first():
    services = [sized("x", 3), sized("y", 2), sized("big", 5)]
    snapshot = cluster(hosts(a=5, b=4, c=2), services, {"x": "a", "y": "b"}, MOVING)
    moves, _, after = outcome(snapshot)
    assert (moves, where(after, "big")) == ([("y", "b", "c"), ("x", "a", "b")], {0: "a"})


def test_many_small_instances_move_for_a_large_one():
    services = [sized("x", 1, 24), sized("big", 24)]
    moves, _, after = outcome(cluster(hosts(a=24, b=24), services, {"x": "ab" * 12}, MOVING))
    assert (len(moves), where(after, "big")) == (12, {0: "a"})


def test_gpu_shares_are_moved_together_to_free_a_whole_gpu():
    def using(share):
        return Task(image="gpu", devices=(DeviceRequest(kind="gpu", share=share),))

    machines = [host(name, devices=(Device(id="gpu0", kind="gpu"),)) for name in "ab"]
    services = [service("half", 2, using(500)), service("whole", 1, using(1000))]
    moves, _, after = outcome(cluster(machines, services, {"half": "ab"}, MOVING))
    assert (moves, where(after, "whole")) == ([("half", "a", "b")], {0: "a"})


def test_an_instance_is_moved_out_of_the_zone_for_anti_affinity():
    machines = [host(name, labels={"zone": zone}) for name, zone in zip("abc", "112", strict=True)]
    shy = service("shy", host="a", anti_affinity=(Affinity("x", per="zone"),))
    moves, _, after = outcome(cluster(machines, [service("x"), shy], {"x": "b"}, MOVING))
    assert (moves, where(after, "shy")) == ([("x", "b", "c")], {0: "a"})


@pytest.mark.parametrize(
    ("pools", "gang", "wanted", "placed", "evicted"),
    [
        (MOVING, False, 3, 2, 2),
        (PREEMPTING, False, 4, 3, 4),  # Two more are preempted once the first two run elsewhere.
        *(
            (pools, True, *case)
            for pools in (MOVING, PREEMPTING)
            for case in [(2, 2, 2), (3, 0, 0)]
        ),
    ],
)
def test_several_instances_get_room_and_a_gang_gets_it_only_as_a_whole(
    pools, gang, wanted, placed, evicted
):
    services = [sized("x", 2, 4, min_available=2), sized("big", 3, wanted, gang=gang, priority=1)]
    moves, stopped, after = outcome(
        cluster(hosts(a=4, b=4, c=4, d=4), services, {"x": "abcd"}, pools)
    )
    assert len(where(after, "big")) == placed
    assert len(where(after, "x")) >= 2
    assert len(moves + stopped) == evicted


def test_no_room_is_made_for_a_service_that_is_held_back_or_gated():
    snapshot = fragmented_cluster(BOTH)
    assert Planner(snapshot).step(0, held={"default.big"}).actions == []
    snapshot.services["default.big"] = replace(snapshot.services["default.big"], depends_on=("z",))
    assert plan(snapshot, 0).actions == []


def test_no_room_is_made_if_a_stopping_instance_will_free_enough():
    snapshot = fragmented_cluster(BOTH)
    snapshot.services["default.y"] = replace(snapshot.services["default.y"], state="stopped")
    planner = Planner(snapshot)
    assert [a.service for _ in range(3) for a in planner.step(0).actions] == ["default.y"]


def test_a_failed_search_is_not_repeated_until_something_changes(monkeypatch):
    searches, find = [], make_room.MoveSearch.find
    monkeypatch.setattr(make_room.MoveSearch, "find", lambda *a: searches.append(a) or find(*a))
    planner = Planner(fragmented_cluster(MOVING, movable=False))
    for now in range(5):
        planner.step(now)
    assert len(searches) == 1
    planner.set_service("default.y", sized("y", 2))
    assert planner.step(5).jobs


def test_a_gang_is_preempted_whole_and_only_if_that_is_cheapest():
    services = [sized("gang", 2, 3, gang=True), sized("one", 1, 2), sized("high", 2, priority=1)]
    placed = {"gang": "abc", "one": "aa"}
    assert outcome(cluster(hosts(a=4, b=2, c=2), services, placed, PREEMPTING))[1] == ["one"] * 2
    services[1] = sized("one", 1, 2, min_available=1)
    _, stopped, after = outcome(cluster(hosts(a=4, b=2, c=2), services, placed, PREEMPTING))
    assert (stopped, where(after, "gang")) == (["gang"] * 3, {})


def crowded_cluster(draw):
    """Returns hosts, services, the host of each service, and a new service that fits nowhere."""
    while True:
        machines = [host(n, memory=draw.randint(4, 8) * G, cpu=6000) for n in "abcd"]
        services, placed = [], {}
        for number in range(10):
            rival = (Affinity(f"s{draw.randrange(10)}"),) * (draw.random() < 0.15)
            fields = {"cpu": draw.randint(0, 3) * 1000, "priority": draw.randrange(3)}
            fields |= {"task": WEB if draw.random() < 0.2 else None, "anti_affinity": rival}
            each = sized(f"s{number}", draw.randint(1, 4), movable=draw.random() < 0.9, **fields)
            if homes := [m.name for m in machines if fits(each, m, services, placed)]:
                services.append(each)
                placed[each.name] = draw.choice(homes)
        task = WEB if draw.random() < 0.3 else None
        new = sized("new", draw.randint(2, 5), cpu=draw.randint(0, 3) * 1000, priority=2, task=task)
        if not any(fits(new, machine, services, placed) for machine in machines):
            return machines, services, placed, new


def fits(new, machine, services, placed):
    there = [new, *(each for each in services if placed.get(each.name) == machine.name)]
    return (
        sum(each.memory for each in there) <= machine.memory
        and sum(each.cpu for each in there) <= machine.cpu
        and sum(each.task == WEB for each in there) <= 1
        and not any(Affinity(b.name) in a.anti_affinity for a in there for b in there if a is not b)
    )


def fewest_moves(machines, services, placed, new, most=3):
    """Finds the fewest moves by brute force.

    Each instance moves at most once, and never to the host that is reserved for the new instance.
    """
    states = {(goal.name, tuple(placed.items())) for goal in machines}
    by_name = {machine.name: machine for machine in machines}
    for moves in range(1, most + 1):
        states = {
            (goal, tuple((now | {each.name: target.name}).items()))
            for goal, now in ((goal, dict(items)) for goal, items in states)
            for each in services
            if each.movable and now[each.name] == placed[each.name]
            for target in machines
            if target.name not in (goal, now[each.name]) and fits(each, target, services, now)
        }
        if any(fits(new, by_name[goal], services, dict(items)) for goal, items in states):
            return moves
    return None


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 900), marks=pytest.mark.full)])
def test_the_moves_are_as_few_as_brute_force_finds(seeds):
    seen = set()
    for seed in seeds:
        machines, services, placed, new = crowded_cluster(random.Random(seed))
        moves, _, after = outcome(cluster(machines, [*services, new], placed, MOVING))
        fewest = fewest_moves(machines, services, placed, new)
        assert (len(moves) if 0 < len(moves) <= 3 else None) == fewest, seed
        assert bool(where(after, "new")) == bool(moves), seed
        seen.add(fewest)
    assert seen >= {None, 1, 2}


def test_the_victims_are_as_cheap_as_brute_force_finds():
    def loss(victims):
        priorities = sorted((each.priority for each in victims), reverse=True)
        return priorities, sum(each.memory for each in victims), sum(each.cpu for each in victims)

    sizes = set()
    for seed in range(150):
        machines, services, placed, new = crowded_cluster(random.Random(seed))
        lower = [each for each in services if each.priority < new.priority]
        enough = [
            loss(victims)
            for machine in machines
            for there in [[each for each in lower if placed[each.name] == machine.name]]
            for size in range(1, len(there) + 1)
            for victims in combinations(there, size)
            if fits(new, machine, [each for each in services if each not in victims], placed)
        ]
        offered = explanation(cluster(machines, [*services, new], placed), "new", 0)["preempt"]
        names = {victim["service"] for victim in offered["victims"]} if offered else ()
        assert loss([s for s in services if s.name in names]) == min(enough, default=loss([])), seed
        sizes.add(len(names))
    assert sizes >= {0, 1, 2}


def test_room_is_made_only_where_required_redundancy_survives_it():
    services = [service("x", 2, WEB), service("new", 1, WEB, requires="name != c")]
    placed = {"x": "ab"}
    pools = [Pool("default", make_room=True, redundancy="host")]
    assert where(outcome(cluster("abc", services, placed, MOVING))[2], "new") == {0: "a"}
    moves, _, after = outcome(cluster("abc", services, placed, pools))
    assert (moves, where(after, "new")) == ([], {})


@pytest.mark.parametrize(
    "seeds", [[*range(15), 301], pytest.param(range(15, 600), marks=pytest.mark.full)]
)
def test_making_room_always_finishes_in_random_clusters(seeds):
    begun = 0
    for seed in seeds:
        draw = random.Random(seed)
        snapshot = random_cluster(draw)
        allowed = {"make_room": True, "preempt": True, "redundancy": draw.choice(["", "", "host"])}
        for name in {each.pool for each in snapshot.hosts.values()}:
            snapshot.pools[name] = replace(snapshot.pool(name), **allowed)
        result = preview(snapshot, 0)
        after = result.outcome
        statuses = [after.status(job) for job in after.jobs.values() if job.kind == "make-room"]
        assert all(status.state == "done" for status in statuses), (seed, statuses)
        assert not any("displacing" in assignment.marks for assignment in after.assignments()), seed
        held = [a for a in result.actions if a.reason.startswith(tuple(ROOM_PREFIXES.values()))]
        assert len(held) == len(set(held)), seed
        begun += len(held)
    assert begun
