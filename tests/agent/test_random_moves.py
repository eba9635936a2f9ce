"""`min_available` holds through random updates, drains, moves and leader failures."""

import random
from collections import Counter
from contextlib import suppress
from math import inf

import pytest

from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.planning.planner import plan
from serviced_sched.store.election import Deposed, Term

HOSTS = "abcd"
SERVICES = {
    "web": {"instances": 3, "min_available": 3, "ports": ["80:80"]},
    "api": {"instances": 5, "min_available": 3, "spread": [{"label": "host", "max_skew": 1}]},
    "db": {"instances": 2, "min_available": 1, "memory": "3G"},
}
GIGABYTES = {"web": 1, "api": 1, "db": 3}


def definition(name, rng, image):
    orders = {"web": ["auto", "start-first"], "db": ["stop-first"]}.get(name)
    policy = {
        "order": rng.choice(orders or ["auto", "start-first", "stop-first"]),
        "parallelism": rng.randrange(4),
        "monitor": rng.choice([0, 2]),
        "deadline": 30,
        "failure_action": rng.choice(["pause", "rollback", "continue"]),
    }
    check = {"test": "true", "interval": 1, "start_period": 4}
    keys = {"name": name, "image": image, "update_config": policy, "healthcheck": check}
    return keys | SERVICES[name]


def random_event(sim, rng):
    name, host = rng.choice(list(SERVICES)), rng.choice(HOSTS)
    match rng.randrange(10):
        case 0 | 1:
            sim.apply(definition(name, rng, rng.choice(["v1", "v2", "slow", "bad", "missing"])))
        case 2:
            sim.operator.command("restart", [name])
        case 3:
            sim.operator.rollback(name)
        case 4:
            sim.drain(host)
        case 5 | 6:
            sim.operator.uncordon(host)
        case 7:
            sim.operator.reschedule(name, rng.randrange(3), "", False)
        case 8:
            sim.change_leader()
        case 9 if jobs := sim.snapshot().open_jobs():
            sim.operator.cancel(rng.choice(jobs).id)


def fail_between_writes(monkeypatch, rng):
    commit = Term.commit

    def commit_partly(term, batch):
        if len(batch) > 1 and rng.random() < 0.3:
            commit(term, batch[: rng.randrange(1, len(batch))])
            raise Deposed
        commit(term, batch)

    monkeypatch.setattr(Term, "commit", commit_partly)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 100))]
)
def test_no_mix_of_operations_breaks_a_minimum_or_overlaps_what_stops_first(
    simulate, monkeypatch, seed
):
    sim, rng = simulate(HOSTS), random.Random(seed)
    sim.behave("slow", healthy_after=3)
    sim.behave("bad", healthy_after=inf)
    sim.behave("missing", pullable=False)
    sim.apply(*(definition(name, rng, "v1") for name in SERVICES))
    sim.run()

    def guarantees_hold():
        for name, keys in SERVICES.items():
            assert sim.healthy(name) >= keys["min_available"], name
        assert max(Counter(index for index, _ in sim.placed("db")).values()) == 1
        assert max(Counter(host for _, host in sim.placed("web")).values()) == 1
        used = Counter()
        for name, size in GIGABYTES.items():
            used.update(host for _, host in sim.placed(name) * size)
        assert max(used.values()) <= 8

    sim.invariants.append(guarantees_hold)
    if seed % 2:
        fail_between_writes(monkeypatch, rng)
    for _ in range(30):
        with suppress(BadInput, Blocked):
            random_event(sim, rng)
        for _ in range(rng.randrange(4)):
            sim.turn()
        sim.now += rng.choice([0, 0, 1, 2, 20])
    monkeypatch.undo()
    for host in HOSTS:
        sim.operator.uncordon(host)
    sim.run(4)
    sim.apply(*(definition(name, rng, "last") for name in SERVICES))
    sim.run(80, tick=4)
    for name, keys in SERVICES.items():
        assert sim.images(name) == ["last"] * keys["instances"]
    snapshot = sim.snapshot()
    assert (snapshot.open_jobs(), plan(snapshot, sim.now).actions) == ([], [])
