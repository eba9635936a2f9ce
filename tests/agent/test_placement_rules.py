"""The placement rules hold through updates, scaling and lost hosts, on a virtual clock."""

import random
from collections import Counter

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.devices import Device, claimed_devices
from serviced_sched.planning.planner import plan
from tests.support.builders import host, where

HOSTS = [host(n, labels={"zone": n}, devices=(Device("gpu0", "gpu"),)) for n in "abc"]
DATASTORES = [
    {"name": "ssd", "path": "/ssd", "size": "2G"},
    {"name": "nfs", "path": "/nfs", "size": "6G", "shared": True},
]


def disk(store):
    volume = {"source": "data", "target": "/data", "size": "2G", "requires": f"name = {store}"}
    return {"volumes": [volume]}


# Under each rule, three instances leave no room to spare.
RULES = {
    "gpu": {"devices": [{"kind": "gpu"}]},
    "local": disk("ssd"),
    "shared": disk("nfs") | {"on_disconnect": "replace"},
    "apart": {"anti_affinity": {"service": "apart", "per": "zone"}},
    "joined": {"affinity": "joined"},
    "even": {"spread": {"label": "zone", "max_skew": 1}},
    "single": {"max_per_host": 1},
}


@pytest.fixture
def sim(simulate):
    return simulate(HOSTS)


def apply(sim, name, instances=3, **fields):
    sim.apply({"name": name, "instances": instances} | RULES[name] | fields, datastores=DATASTORES)


def lose_host(sim, name):
    sim.kill_agent(name)
    sim.runtimes[name].down = True
    sim.run(80, tick=5)


@pytest.mark.parametrize("name", RULES)
def test_an_old_instance_does_not_block_its_successor(sim, name):
    apply(sim, name)
    sim.run(5)
    before, old = sim.placed(name), set(sim.containers(name))
    running = []
    sim.invariants.append(lambda: running.append(len(sim.containers(name))))
    apply(sim, name, image="next")
    sim.run(30)
    assert sim.placed(name) == before
    assert not old & set(sim.containers(name))
    assert (min(running), max(running)) == (2, 3)


@pytest.mark.parametrize("name", RULES)
def test_scaling_down_gives_back_the_room_to_scale_up(sim, name):
    for instances in (3, 1, 3):
        apply(sim, name, instances)
        sim.run(5)
        assert len(sim.placed(name)) == instances


@pytest.mark.parametrize("name", RULES)
def test_instances_of_a_lost_host_move_only_as_the_rules_allow(sim, name):
    apply(sim, name)
    sim.run(5)
    lose_host(sim, "a")
    expected = {"shared": [1, 2], "even": [1, 2], "joined": [3]}.get(name, [1, 1])
    assert sorted(Counter(home for _, home in sim.placed(name)).values()) == expected
    sim.runtimes["a"].down = False
    sim.start_agent("a")
    sim.run(10)
    assert [index for index, _ in sim.placed(name)] == [0, 1, 2]


def test_an_instance_waits_for_its_local_disk_though_another_host_has_room(sim):
    apply(sim, "local", 1)
    sim.run(5)
    lose_host(sim, "a")
    assert sim.placed("local") == []
    assert sim.snapshot().waiting["default.local"][0].reason.startswith("its data is on a")


def test_a_pair_with_an_affinity_is_updated_in_place_and_moves_together(sim):
    for version in "12":
        web = {"name": "web", "image": f"web{version}", "affinity": "db"}
        sim.apply(web, {"name": "db", "image": f"db{version}"})
        sim.run(10)
    assert sim.placed("web") == sim.placed("db") == [(0, "a")]
    assert len(sim.starts("web")) == len(sim.starts("db")) == 2
    lose_host(sim, "a")
    assert sim.placed("web") == sim.placed("db") == [(0, "b")]


def test_a_host_starts_a_limited_number_of_instances_at_once(simulate):
    sim = simulate("a")
    sim.behave("web", healthy_after=5)
    web = {"name": "web", "instances": 5, "healthcheck": {"test": "true", "interval": "1s"}}
    sim.apply(web, pools=[{"name": "default", "dispatch": {"starting_per_host": 2}}])
    sim.run(30)
    assert list(Counter(sim.starts("web")).values()) == [2, 2, 1]


def test_a_limit_per_cycle_only_delays(sim):
    pool = {"name": "default", "dispatch": {"considered_per_cycle": 1}}
    sim.apply({"name": "big", "memory": "9G"}, {"name": "web", "instances": 5}, pools=[pool])
    sim.run(10)
    assert len(sim.placed("web")) == 5


@pytest.mark.parametrize("seed", range(10))
def test_a_long_running_planner_does_what_a_new_one_predicted(sim, seed):
    rng = random.Random(seed)

    def no_gpu_is_used_twice():
        for document in sim.snapshot().host_assignments.values():
            active = (each for each in document.assignments if each.is_active)
            assert sum(bool(claimed_devices(each.claims)) for each in active) <= 1

    sim.invariants.append(no_gpu_is_used_twice)
    sim.run(0)
    names = rng.sample(list(RULES), 4)
    for _ in range(8):
        image, memory = f"image{rng.randrange(2)}", rng.choice(["1G", "2G"])
        apply(sim, rng.choice(names), rng.randrange(5), image=image, memory=memory)
        predicted = preview(sim.snapshot(), sim.now).outcome
        sim.run(15)
        assert plan(sim.snapshot(), sim.now).actions == []
        for name in names:
            assert sim.placed(name) == list(where(predicted, name).items())
