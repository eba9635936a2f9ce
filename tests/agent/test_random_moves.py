"""Random updates, drains and moves at once, with leaders falling: the minimum always holds."""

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


def definition(name, draw, image):
    orders = {"web": ["auto", "start-first"], "db": ["stop-first"]}.get(name)
    policy = {
        "order": draw.choice(orders or ["auto", "start-first", "stop-first"]),
        "parallelism": draw.randrange(4),
        "monitor": draw.choice([0, 2]),
        "deadline": 30,
        "failure_action": draw.choice(["pause", "rollback", "continue"]),
    }
    check = {"test": "true", "interval": 1, "start_period": 4}
    keys = {"name": name, "image": image, "update_config": policy, "healthcheck": check}
    return keys | SERVICES[name]


def disturb(sim, draw):
    name, host = draw.choice(list(SERVICES)), draw.choice(HOSTS)
    match draw.randrange(10):
        case 0 | 1:
            sim.apply(definition(name, draw, draw.choice(["v1", "v2", "slow", "bad", "missing"])))
        case 2:
            sim.operator.command("restart", [name])
        case 3:
            sim.operator.rollback(name)
        case 4:
            sim.drain(host)
        case 5 | 6:
            sim.operator.uncordon(host)
        case 7:
            sim.operator.reschedule(name, draw.randrange(3), "", False)
        case 8:
            sim.change_leader()
        case 9 if jobs := sim.snapshot().open_jobs():
            sim.operator.cancel(draw.choice(jobs).id)


def fall_between_writes(monkeypatch, draw):
    commit = Term.commit

    def in_part(term, batch):
        if len(batch) > 1 and draw.random() < 0.3:
            commit(term, batch[: draw.randrange(1, len(batch))])
            raise Deposed
        commit(term, batch)

    monkeypatch.setattr(Term, "commit", in_part)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 100))]
)
def test_no_mix_of_operations_breaks_a_minimum_or_overlaps_what_stops_first(
    simulate, monkeypatch, seed
):
    sim, draw = simulate(HOSTS), random.Random(seed)
    sim.behave("slow", healthy_after=3)
    sim.behave("bad", healthy_after=inf)
    sim.behave("missing", pullable=False)
    sim.apply(*(definition(name, draw, "v1") for name in SERVICES))
    sim.run()

    def promises_hold():
        for name, keys in SERVICES.items():
            assert sim.healthy(name) >= keys["min_available"], name
        assert max(Counter(index for index, _ in sim.placed("db")).values()) == 1
        assert max(Counter(host for _, host in sim.placed("web")).values()) == 1
        used = Counter()
        for name, size in GIGABYTES.items():
            used.update(host for _, host in sim.placed(name) * size)
        assert max(used.values()) <= 8

    sim.invariants.append(promises_hold)
    if seed % 2:
        fall_between_writes(monkeypatch, draw)
    for _ in range(30):
        with suppress(BadInput, Blocked):
            disturb(sim, draw)
        for _ in range(draw.randrange(4)):
            sim.turn()
        sim.now += draw.choice([0, 0, 1, 2, 20])
    monkeypatch.undo()
    for host in HOSTS:
        sim.operator.uncordon(host)
    sim.run(4)
    sim.apply(*(definition(name, draw, "last") for name in SERVICES))
    sim.run(80, tick=4)
    for name, keys in SERVICES.items():
        assert sim.images(name) == ["last"] * keys["instances"]
    snapshot = sim.snapshot()
    assert (snapshot.open_jobs(), plan(snapshot, sim.now).actions) == ([], [])
