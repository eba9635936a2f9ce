"""Compares the verdict of `check` with what the real leader and workers do when hosts fail."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.job import Filter
from serviced_sched.operations.redundancy import check_report
from tests.support.builders import G, definitions, host
from tests.support.operations import capacity_report, plan_report
from tests.support.simulation import Simulation

SHARED_DISK = {"source": "data", "target": "/data", "size": "1G"}
KEYS = [
    *[{}] * 6,
    {"on_disconnect": "wait"},
    {"on_disconnect": "stop"},
    {"standby": True},
    {"max_per_host": 1},
    {"volumes": [SHARED_DISK]},
    {"volumes": ["data:/data"]},
    {"instances": "per-host", "memory": "512M", "requires": "zone = z0"},
]


def random_cluster(rng, folder):
    size = rng.randint(3, 6)
    hosts = [
        host(f"h{n}", memory=rng.randint(6, 12) * G, labels={"zone": f"z{n % 3}"})
        for n in range(size)
    ]
    sim = Simulation(folder, hosts)
    services = []
    for n in range(rng.randint(2, 4)):
        keys = {
            "name": f"s{n}",
            "instances": rng.randint(1, 3),
            "memory": f"{rng.randint(1, 4)}G",
        }
        needs = [f"s{rng.randrange(n)}"] if n and rng.random() < 0.5 else []
        services.append(keys | {"depends_on": needs} | rng.choice(KEYS))
    nas = {"name": "nas", "path": "/nas", "size": "1T", "shared": True}
    sim.apply(*services, datastores=[nas], pools=[{"name": "default", "grace": "30s"}])
    sim.run(15)
    if rng.random() < 0.3:
        sim.operator.configure({"brake-share": rng.choice([0.4, 0.6])})
    if rng.random() < 0.4:
        sim.operator.command(rng.choice(["hold", "stop", "pause"]), [rng.choice(services)["name"]])
    if rng.random() < 0.3:
        sim.operator.add_filter(Filter("", rng.choice(["pause", "reject"])))
    if rng.random() < 0.3:
        grant = replace(Grant("default"), quota=Quota(instances=1))
        sim.operator.store([grant])
    sim.run(5)
    return sim


def count_running(sim, without=()):
    """Counts the running containers that the runtimes report, except per-host services."""
    services = sim.snapshot().services
    return Counter(
        seen.ref.service
        for name, runtime in sim.runtimes.items()
        for seen in (() if name in without else runtime.observe())
        if seen.state == "running" and services[seen.ref.service].instances != "per-host"
    )


def compare_with_leader(seeds, folder):
    verdicts = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        (folder / str(seed)).mkdir()
        sim = random_cluster(rng, folder / str(seed))
        snapshot, before = sim.snapshot(), count_running(sim)
        # Pending work may take the room that a repair needs.
        if any(snapshot.waiting.values()):
            sim.database.close()
            continue
        label, lost = rng.choice(["host", "zone"]), rng.choice(list(sim.hosts.values()))
        value = lost.labels.get(label, lost.name)
        gone = [h.name for h in sim.hosts.values() if h.labels.get(label, h.name) == value]
        failures = check_report(snapshot, sim.now, label, 10)["failures"]
        verdict = next((f["verdict"] for f in failures if f["lose"] == value), "repaired")
        plan = plan_report(snapshot, definitions(), False, sim.now, without=gone)
        room = capacity_report(snapshot, sim.now, memory="1G", lose=label)

        for name in gone:
            sim.kill_agent(name)
        sim.run(120, tick=5)
        is_repaired = count_running(sim, without=gone) >= before
        sim.database.close()

        assert is_repaired == (verdict == "repaired"), (seed, verdict)
        assert is_repaired or plan["pending"] or plan["blocked"], seed
        assert not (is_repaired and plan["pending"]), seed
        assert not (failures and room["fit_redundant"]), seed
        verdicts[verdict] += 1
    assert verdicts.keys() == {"repaired", "stuck", "blocked"}, verdicts


def test_check_predicts_whether_the_leader_repairs_a_loss(tmp_path):
    compare_with_leader(range(30), tmp_path)


@pytest.mark.full
def test_check_predicts_repairs_for_many_clusters(tmp_path):
    compare_with_leader(range(30, 330), tmp_path)
