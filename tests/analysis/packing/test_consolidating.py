"""The packing search behind `rebalance --consolidate`."""

import random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.model.host import Cordon, Size
from serviced_sched.model.job import Job
from serviced_sched.model.report import SETTLED
from serviced_sched.model.service import Spread
from serviced_sched.model.task import Port, Task, Volume
from tests.support.builders import G, cluster, host, service
from tests.support.moving_data import with_sizes
from tests.support.packing import perfect_packing


def consolidate(snapshot, *max_moves, **options):
    """Returns the plan, once the real planner has made all its moves."""
    plan = rebalance(snapshot, 0, *max_moves, consolidate=True, **options)
    snapshot = snapshot.fork()
    job = snapshot.jobs["1"] = Job("rebalance", "1", moves=plan.moves, **options)
    outcome = preview(snapshot, 0).outcome
    now_on = {(each.service, each.index): each.host for each in outcome.assignments()}
    assert outcome.status(job).state == "done"
    assert all(now_on[move.service, move.index] == move.target for move in plan.moves)
    return plan


def moved(plan):
    return [move.service.removeprefix("default.") + move.target for move in plan.moves]


def sized(layout, memory=10, **fields):
    """Builds a cluster from a layout like {"a": {"x": 3}}. A keyword gives a service's fields."""
    services = [
        service(name, memory=size * G, **fields.get(name, {}))
        for own in layout.values()
        for name, size in own.items()
    ]
    placed = {name: [home] for home, own in layout.items() for name in own}
    return cluster([host(name, memory=memory * G) for name in layout], services, placed)


# No host's instances fit in the gaps of the others. If x joins y, its host has room for one more.
IN_THE_WAY = {"a": {"v": 4, "x": 2}, "b": {"y": 5, "z": 3}, "c": {"w": 6}}
ONE_SHOT = Task(image="migrate", one_shot=True)
B_STAYS = {"y": {"movable": False}, "z": {"movable": False}}


@pytest.mark.parametrize("strategy", ["balance", "pack", "least-waste"])
def test_an_instance_makes_way_first_and_nothing_else_moves(strategy):
    movers = {name: {"strategy": strategy} for name in "xw"}
    plan = consolidate(sized(IN_THE_WAY, v={"movable": False}, **B_STAYS, **movers))
    assert (moved(plan), plan.emptied) == (["xb", "wa"], ["c"])


def test_it_keeps_to_the_limit_on_moves():
    snapshot = sized(IN_THE_WAY)
    assert [len(consolidate(snapshot, limit).moves) for limit in (1, 2, 9)] == [0, 2, 2]


def test_a_packing_that_needs_two_instances_to_swap_full_hosts_is_not_planned():
    layout = {"a": {"p": 5, "x": 4}, "b": {"q": 4, "y": 5}, "c": {"w": 2}}
    fixed = {"p": {"movable": False}, "q": {"movable": False}}
    assert consolidate(sized(layout, **fixed)).moves == ()
    assert rebalance(sized(layout, 11, **fixed), 0, consolidate=True).emptied == ["c"]


def test_nothing_moves_to_a_cordoned_host():
    snapshot = sized(IN_THE_WAY, v={"movable": False}, **B_STAYS)
    snapshot.hosts["b"] = replace(snapshot.hosts["b"], cordon=Cordon("b"))
    assert consolidate(snapshot).moves == ()


def test_a_rule_that_the_sizes_do_not_show_is_obeyed():
    port = {"task": Task(image="web", ports=(Port(80, 80),))}
    fields = {"x": port, "y": port | {"movable": False}, "z": {"movable": False}}
    plan = consolidate(sized(IN_THE_WAY, **fields))
    assert (moved(plan), plan.emptied) == ([], [])


def test_data_is_copied_only_from_a_host_that_is_emptied():
    data = {"task": Task(image="db", volumes=(Volume("volume", "x", "/data"),))}
    snapshot = sized(IN_THE_WAY, x=data, v={"movable": False}, **B_STAYS)
    assert consolidate(with_sizes(snapshot, {"x": G}), move_data=True).moves == ()


def test_an_instance_makes_way_for_one_with_data():
    data = {"task": Task(image="db", volumes=(Volume("volume", "w", "/data"),))}
    snapshot = sized(IN_THE_WAY, w=data, v={"movable": False}, **B_STAYS)
    plan = consolidate(with_sizes(snapshot, {"w": G}), move_data=True)
    assert (moved(plan), plan.data_size) == (["xb", "wa"], G)


@pytest.mark.parametrize("strategy", ["balance", "rank"])
def test_unreserved_instances_count_by_their_estimates(strategy):
    services = [service("web", 6, memory=0, strategy=strategy)]
    snapshot = cluster("abcdef", services, {"web": "abcdef"})
    snapshot.estimates["default.web"] = Size(100, 3 * G)
    plan = consolidate(snapshot)
    assert (len(plan.emptied), len(plan.moves)) == (3, 3)


@pytest.mark.parametrize(("reserved", "emptied"), [(0, 2), (2 * G, 3)])
def test_only_reservations_fill_a_hosts_memory_to_the_last_byte(reserved, emptied):
    snapshot = cluster("abcd", [service("web", 4, memory=reserved)], {"web": "abcd"})
    snapshot.estimates["default.web"] = Size(100, 2 * G)
    assert len(consolidate(snapshot).emptied) == emptied


def test_a_one_shot_that_has_completed_keeps_no_host_in_use():
    services = [service("db", host="a"), service("web"), service("migrate", task=ONE_SHOT)]
    snapshot = cluster("ab", services, {"db": "a", "web": "b", "migrate": "b"})
    (done,) = (each for each in snapshot.assignments() if each.service == "default.migrate")
    snapshot.reports["b"].assignments[done.serial] = replace(SETTLED["run"], phase="completed")
    plan = consolidate(preview(snapshot, 0).outcome)
    assert (moved(plan), plan.emptied) == (["weba"], ["b"])


def test_an_unreserved_instance_does_not_move_to_a_busy_host():
    snapshot = cluster(
        "ab", [service("db", host="a"), service("web", memory=0)], {"db": "a", "web": "b"}
    )
    assert consolidate(snapshot).emptied == ["b"]
    snapshot.reports["a"] = replace(snapshot.reports["a"], load=0.98)
    assert consolidate(snapshot).moves == ()


def hosts_left(snapshot, plan):
    return len({each.host for each in snapshot.assignments()}) - len(plan.emptied)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.full)])
def test_it_reaches_a_packing_with_no_room_to_spare(seeds):
    left = []
    for seed in seeds:
        snapshot = preview(perfect_packing(random.Random(seed), 6, 14), 0).outcome
        left.append(hosts_left(snapshot, consolidate(snapshot)))
    assert left == [6] * len(seeds)


def test_a_spread_survives():
    draw = random.Random(0)
    hosts = [host(f"h{n:02}", labels={"zone": f"z{n % 3}"}, memory=20 * G) for n in range(12)]
    services = [
        service(f"s{n}", 3, memory=size * G, spread=(Spread("zone", draw.choice([1, None])),))
        for n, size in enumerate([11, 9, 8, 7, 5, 10, 6, 4])
    ]
    snapshot = preview(cluster(hosts, services), 0).outcome
    plan = consolidate(snapshot)
    assert hosts_left(snapshot, plan) == 9
    assert {term.kind for term in plan.after} == {"evenness"}
