"""The real loss of a host ends as `check` predicted."""

import pytest

from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.host import Pool
from serviced_sched.planning import proposals, repair
from serviced_sched.planning.redundancy.greedy import Arrangement
from tests.support.builders import host
from tests.support.losses import STUCK, ganeti, sized
from tests.support.simulation import Simulation

GRACE = Pool("default").grace


@pytest.fixture
def simulate_snapshot(tmp_path):
    """Makes a simulation of a snapshot whose services have one instance each."""
    made = []

    def make(snapshot, **keys):
        folder = tmp_path / str(len(made))
        folder.mkdir()
        made.append(sim := Simulation(folder, snapshot.hosts.values()))
        sim.operator.configure({"brake-hosts": 0})  # These tests lose whole zones.
        original_hosts = {
            assignment.service: assignment.host for assignment in snapshot.assignments()
        }
        entries = [
            {"name": each.name, "cpu": each.cpu / 1000, "memory": each.memory}
            | {"tags": list(each.tags), "anti_affinity": [{"tag": tag} for tag in each.tags]}
            | keys.get(each.name, {})
            for each in snapshot.services.values()
        ]
        pools = [
            {"name": "default", "overcommit": {"cpu": snapshot.pool("default").cpu_overcommit}}
        ]
        pinned = (e | {"host": original_hosts[f"default.{e['name']}"]} for e in entries)
        sim.apply(*pinned, pools=pools)
        sim.run(2)
        sim.apply(*entries)
        sim.run(1)
        assert {each.service: each.host for each in sim.snapshot().assignments()} == original_hosts
        return sim

    yield make
    for sim in made:
        sim.database.close()


def missing_after_killing(sim, *names, apart=0):
    for name in names:
        sim.kill_agent(name)
        sim.run(apart)
    sim.run(GRACE - 2 - apart * len(names), tick=GRACE - 2 - apart * len(names))
    sim.run(6 + apart * len(names))
    alive = [each for each in sim.containers() if each[1] not in names]
    return len(sim.snapshot().services) - len(alive)


def test_killing_a_host_leaves_unplaced_what_check_predicted(simulate_snapshot):
    sim = simulate_snapshot(sized(dict.fromkeys("abc", 8), dict.fromkeys("abc", (5,))))
    failure = check(sim.snapshot(), sim.now, "host", 60).failures[0]
    assert (failure.lose, failure.unplaced, missing_after_killing(sim, "a")) == ("a", 1, 1)


_QUICK_CASES = ("tight-4-16-s3.data", "hand-order-false-alarm.data", "hand-exact-fit.data")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in _QUICK_CASES else pytest.mark.full)
        for name in STUCK
        if not STUCK[name]
    ],
)
def test_a_redundant_cluster_survives_each_host(simulate_snapshot, name):
    snapshot = ganeti(name)
    for each in snapshot.hosts:
        assert missing_after_killing(simulate_snapshot(snapshot), each) == 0


def cluster_that_defeats_balance():
    """Under `balance`, the two small instances take a host each, and the large one cannot fit."""
    return sized({"a": 12, "b": 8, "c": 8}, {"a": [3, 3, 6]})


def test_a_loss_is_repaired_where_the_solver_would_be_too_slow(simulate_snapshot, monkeypatch):
    monkeypatch.setattr(proposals, "is_tractable", lambda *_: False)
    assert missing_after_killing(simulate_snapshot(cluster_that_defeats_balance()), "a") == 0


def test_a_loss_is_repaired_where_only_the_solver_finds_a_placement(simulate_snapshot, monkeypatch):
    monkeypatch.setattr(proposals, "is_tractable", lambda *_: False)
    monkeypatch.setattr(repair, "arrange", lambda _, needs, __: Arrangement([], list(needs)))
    assert missing_after_killing(simulate_snapshot(cluster_that_defeats_balance()), "a") == 0


def test_room_is_kept_for_an_instance_that_waits_for_another(simulate_snapshot):
    assert (
        missing_after_killing(
            simulate_snapshot(cluster_that_defeats_balance(), a2={"depends_on": ["a0"]}), "a"
        )
        == 0
    )


def test_room_is_kept_for_the_hosts_of_a_zone_that_are_still_in_their_grace_period(
    simulate_snapshot,
):
    snapshot = sized(dict.fromkeys("abcd", 8), {"a": [3, 3], "b": [6]})
    for name, zone in zip("abcd", "xxyz", strict=True):
        snapshot.hosts[name] = host(name, labels={"zone": zone})
    sim = simulate_snapshot(snapshot)
    assert check(sim.snapshot(), sim.now, "zone", 60).failures == []
    assert missing_after_killing(sim, "a", "b", apart=4) == 0


def test_a_drain_follows_the_arrangement_that_was_found(simulate_snapshot):
    sim = simulate_snapshot(sized({"a": 16, "b": 8, "c": 8}, {"a": [3, 3, 2, 2, 2, 4]}))
    sim.operator.drain("a", ignore_soft=False, dry_run=False)
    sim.run(60)
    assert sorted(home for _, home, _ in sim.containers()) == list("bbbccc")
