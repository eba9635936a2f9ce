"""Runs random commands and faults against the real loops, and checks what the runtimes run."""

import random
from collections import Counter

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.planning.planner import plan
from tests.support.builders import where

NAMES = ["web", "api", "db", "log", "zk"]
GIGABYTES = {"web": 1, "api": 3, "db": 2, "log": 1, "zk": 1}


def definition(name, rng):
    common = {"name": name, "image": f"{name}-{rng.randrange(3)}", "memory": f"{GIGABYTES[name]}G"}
    count = {"instances": rng.randrange(5)}
    return (
        common
        | {
            "web": count | {"ports": ["80:80"], "strategy": "prefer-separate"},
            "api": count | {"strategy": "pack", "healthcheck": {"test": "true"}},
            "db": count | {"volumes": ["data:/data"], "start_level": 1},
            "log": {"instances": "per-host"},
            "zk": count | {"change_options": ["restartAllOnInstanceChanged"], "start_level": 2},
        }[name]
    )


def random_event(sim, rng):
    name, host = rng.choice(NAMES), rng.choice("abc")
    known = f"default.{name}" in {
        k for k, s in sim.snapshot().services.items() if s.state != "removed"
    }
    match rng.randrange(9):
        case 0 | 1 | 2:
            sim.apply(definition(name, rng))
        case 3 | 4 if known:
            verb = rng.choice(["start", "start", "stop", "pause", "restart", "remove"])
            sim.operator.command(verb, [name])
        case 5 if host in sim.workers:
            sim.kill_agent(host)
        case 6:
            sim.start_agent(host)
        case 7:
            sim.change_leader()
        case 8:
            sim.runtimes[host].down = rng.random() < 0.3
    for _ in range(rng.randrange(4)):
        sim.turn()
    sim.now += rng.choice([0, 0, 1, 5, 70])


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.full) for n in range(10, 30))]
)
def test_any_history_keeps_the_rules_and_settles(sim, seed):
    rng = random.Random(seed)
    data_hosts = {}

    def rules_hold():
        for host, document in sim.snapshot().host_assignments.items():
            counted = [
                each.service.removeprefix("default.")
                for each in document.assignments
                if each.goal != "follow"
            ]
            assert sum(map(GIGABYTES.get, counted)) <= 8, host
            assert counted.count("web") <= 1, host
        for index, host in sim.placed("db"):
            assert data_hosts.setdefault(index, host) == host

    sim.invariants.append(rules_hold)
    for _ in range(60):
        random_event(sim, rng)
    for host in "abc":
        sim.runtimes[host].down = False
        sim.start_agent(host)
    sim.run(40)

    snapshot = sim.snapshot()
    assert plan(snapshot, sim.now).actions == []  # A new planner agrees with the leader's.
    for service in snapshot.services.values():
        state = "paused" if service.state == "paused" else "running"
        real = [(index, host) for index, host, _ in sim.containers(service.name, state)]
        assigned = list(where(snapshot, service.name).items())
        assert real == assigned or (state == "paused" and set(real) < set(assigned))
        if service.state == "running" and service.instances != "per-host":
            states = Counter(row["state"] for row in sim.ps(service.name))
            assert states["running"] + states["pending"] == service.instances == states.total()
    everything = sim.containers() + sim.containers(state="paused")
    assert len(everything) <= len(list(snapshot.assignments()))


@pytest.mark.parametrize("seed", range(15))
def test_a_preview_matches_what_then_happens(sim, seed):
    rng = random.Random(seed)
    sim.run(0)
    for _ in range(8):
        sim.apply(definition(rng.choice(NAMES), rng))
        predicted = preview(sim.snapshot(), sim.now).outcome
        sim.run(12)
        for name in NAMES:
            assert sim.placed(name) == list(where(predicted, name).items())
