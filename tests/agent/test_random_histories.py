"""Random operators and faults against the real loops, judged by what the runtimes run."""

import random
from collections import Counter

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.planning.planner import plan
from tests.support.builders import where

NAMES = ["web", "api", "db", "log", "zk"]
GIGABYTES = {"web": 1, "api": 3, "db": 2, "log": 1, "zk": 1}


def definition(name, draw):
    common = {"name": name, "image": f"{name}-{draw.randrange(3)}", "memory": f"{GIGABYTES[name]}G"}
    count = {"instances": draw.randrange(5)}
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


def disturb(sim, draw):
    name, host = draw.choice(NAMES), draw.choice("abc")
    known = f"default.{name}" in {
        k for k, s in sim.snapshot().services.items() if s.state != "removed"
    }
    match draw.randrange(9):
        case 0 | 1 | 2:
            sim.apply(definition(name, draw))
        case 3 | 4 if known:
            verb = draw.choice(["start", "start", "stop", "pause", "restart", "remove"])
            sim.operator.command(verb, [name])
        case 5 if host in sim.workers:
            sim.kill_agent(host)
        case 6:
            sim.start_agent(host)
        case 7:
            sim.change_leader()
        case 8:
            sim.runtimes[host].down = draw.random() < 0.3
    for _ in range(draw.randrange(4)):
        sim.turn()
    sim.now += draw.choice([0, 0, 1, 5, 70])


@pytest.mark.parametrize("seed", range(30))
def test_any_history_keeps_the_rules_and_comes_to_rest(sim, seed):
    draw = random.Random(seed)
    data_homes = {}

    def rules_hold():
        for host, document in sim.snapshot().host_assignments.items():
            counted = [
                c.service.removeprefix("default.")
                for c in document.assignments
                if c.goal != "follow"
            ]
            assert sum(map(GIGABYTES.get, counted)) <= 8, host
            assert counted.count("web") <= 1, host
        for index, host in sim.placed("db"):
            assert data_homes.setdefault(index, host) == host

    sim.invariants.append(rules_hold)
    for _ in range(60):
        disturb(sim, draw)
    for host in "abc":
        sim.runtimes[host].down = False
        sim.start_agent(host)
    sim.run(40)

    snapshot = sim.snapshot()
    assert plan(snapshot, sim.now).actions == []  # a fresh planner agrees with the warm one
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
def test_a_preview_is_what_then_happens(sim, seed):
    draw = random.Random(seed)
    sim.run(0)
    for _ in range(8):
        sim.apply(definition(draw.choice(NAMES), draw))
        promised = preview(sim.snapshot(), sim.now).outcome
        sim.run(12)
        for name in NAMES:
            assert sim.placed(name) == list(where(promised, name).items())
