import subprocess
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from serviced_sched.api.metrics import MAX_POOLS, OTHER_POOLS, cluster_metrics
from serviced_sched.formats.load import load_snapshot
from serviced_sched.runtime.interface import RuntimeFailure
from tests.support.awkward import AWKWARD
from tests.support.builders import G, cluster, host, service
from tests.support.programs import program
from tests.support.simulation import Simulation


def samples(families):
    return {
        (sample.name.removeprefix("serviced_sched_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_number_of_series_does_not_grow_with_the_cluster():
    def series(size):
        hosts = [host(f"h{n}", pool=f"p{n}") for n in range(size)]
        return samples(cluster_metrics(cluster(hosts, [service(f"s{n}") for n in range(size)]), 0))

    small, large = series(MAX_POOLS + 1), series(300)
    assert len(small) == len(large)
    assert large["memory_capacity_bytes", OTHER_POOLS] == (300 - MAX_POOLS) * 8 * G


def test_the_metrics_describe_a_cluster_with_failures(tmp_path):
    sim = Simulation(tmp_path)
    sim.behave("leaky", exits_after=30, oom_killed=True)
    sim.behave("absent", pullable=False)
    sim.apply({"name": "big", "memory": "9G"})
    sim.run(50)
    sim.change_leader()
    sim.apply({"name": "leaky", "cpu": 0.5}, {"name": "absent"})
    sim.kill_agent("c")
    sim.run(70)
    found = samples(
        [*cluster_metrics(sim.snapshot(), sim.now), *sim.leader.metrics.registry.collect()]
    )
    sim.database.close()
    expected = {
        ("hosts", "ready"): 2,
        ("hosts", "lost"): 1,
        ("hosts", "unreachable"): 0,
        ("services", "running"): 3,
        ("instances", "running"): 1,
        ("instances", "failed"): 1,
        ("instances", "pending"): 1,
        ("pending_age_seconds",): 120,
        ("cpu_reserved_cores", "default"): 0.5,
        ("memory_reserved_bytes", "default"): 2 * G,
        ("memory_capacity_bytes", "default"): 16 * G,
        ("actions_total", "start"): 2,
        ("instance_restarts_total",): 2,
        ("instance_failures_total", "oom"): 2,
        ("instance_failures_total", "start"): 10,  # it is tried on a second host
        ("instance_failures_total", "exit"): 0,
        ("leader_terms_total",): 1,
    }
    assert {key: found[key] for key in expected} == expected
    # Each plan is one commit. One more adds the new services to their network's record, and
    # another stores the first kill in the history of use.
    assert 0 < found["phase_seconds_count", "plan"] == found["commit_seconds_count",] - 2 < 40


def test_a_cordoned_host_is_never_counted_as_down(tmp_path):
    (tmp_path / "cluster.yaml").write_text(
        "hosts: [{name: a, state: lost, cordoned: true}, {name: b}, {name: c, state: lost}]\n"
        "jobs: [{kind: drain, host: b}]"
    )
    snapshot, now, _ = load_snapshot(tmp_path / "cluster.yaml")
    found = samples(cluster_metrics(snapshot, now))
    states = {key[1]: count for key, count in found.items() if key[0] == "hosts" and count}
    assert states == {"cordoned": 1, "draining": 1, "lost": 1}


def test_an_update_that_cannot_continue_is_counted_as_stalled(tmp_path):
    sim = Simulation(tmp_path)
    sim.behave("absent", pullable=False)
    sim.apply({"name": "web"})
    sim.run()
    sim.apply({"name": "web", "image": "absent"})
    sim.run(30)
    found = samples(cluster_metrics(sim.snapshot(), sim.now))
    sim.database.close()
    assert (found["jobs", "stalled"], found["jobs", "running"]) == (1, 0)


@pytest.mark.parametrize(("absent", "held"), [(0, 0), (1, 0), (3, 3)])
def test_the_hosts_that_the_brake_holds_are_counted(absent, held):
    hosts = [host(f"h{n}", unreachable_since=0.0 if n < absent else None) for n in range(5)]
    assert samples(cluster_metrics(cluster(hosts, []), 1000))["braked_hosts",] == held


def test_a_pool_that_a_worker_names_cannot_forge_a_series():
    pool = AWKWARD + '"} 1\nserviced_sched_leader 1\n#'
    families = list(cluster_metrics(cluster([host("a", pool=pool)], []), 0))
    text = generate_latest(SimpleNamespace(collect=lambda: families))
    subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)
    read = samples(text_string_to_metric_families(text.decode()))
    assert read == samples(families)
    assert read["memory_capacity_bytes", pool] == 8 * G


@pytest.mark.parametrize("restored", [False, True])
def test_a_restored_store_is_shown(restored):
    snapshot = cluster([host("a")], [])
    snapshot.restored = restored
    assert samples(cluster_metrics(snapshot, 0))["store_restored",] == restored


def test_a_host_on_which_nothing_starts_is_counted_as_avoided(tmp_path, monkeypatch):
    def fail(ref, task):
        raise RuntimeFailure("no space left on device")

    sim = Simulation(tmp_path)
    monkeypatch.setattr(sim.runtimes["c"], "start", fail)
    sim.apply({"name": "web", "instances": 3})
    sim.run(15)
    found = samples(cluster_metrics(sim.snapshot(), sim.now))
    sim.database.close()
    assert (found["hosts", "avoided"], found["hosts", "ready"]) == (1, 2)
