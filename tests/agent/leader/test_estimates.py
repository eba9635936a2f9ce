"""The leader stores measured use seldom, and plans by it."""

import random
from collections import Counter

import pytest

from serviced_sched.agent.leader import estimates
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.write import snapshot_document, to_yaml
from serviced_sched.model.host import Size
from serviced_sched.model.samples import HostSamples, Sample
from serviced_sched.model.units import MAX_BYTES, MAX_CORES
from serviced_sched.store.backup import Copier
from serviced_sched.store.interface import Put
from tests.agent.leader.test_work import Work
from tests.support.builders import G

M = 1024**2
WEB = {"name": "web", "instances": 3, "memory": 0}


def estimates_written(work):
    """Returns the keys of each commit that stored estimates."""
    return [keys for keys in work.commits if any(key.startswith("estimates/") for key in keys)]


@pytest.fixture
def use(sim):
    """Maps a service's name to a function that gives a sample of one of its instances."""
    by_name = {}

    def samples_of(host):
        seen = (each.ref for each in sim.runtimes[host].observe())
        names = {ref.serial: ref.service.split(".")[1] for ref in seen}
        return HostSamples({n: by_name[name]() for n, name in names.items() if name in by_name})

    sim.samples_of = samples_of
    return by_name


@pytest.fixture
def measured(sim, use):
    use["web"] = lambda: Sample(0.23, 300 * M)
    sim.apply(WEB)
    sim.run(40, tick=10)
    assert sim.snapshot().estimates == {"default.web": Size(250, 320 * M)}
    return sim


def test_noisy_load_causes_few_writes_no_planning_and_no_moves(sim, use, monkeypatch):
    draw, names = random.Random(0), [f"s{n}" for n in range(6)]
    for name in names:
        use[name] = lambda: Sample(draw.uniform(0.1, 0.9), int(draw.uniform(400, 600) * M))
    sim.operator.configure({"auto-rebalance": "yes", "rebalance-settle": 10})
    sim.apply(*(WEB | {"name": name} for name in names))
    sim.run(3)
    work = Work(sim, monkeypatch)
    sim.run(3600, tick=10)
    # Of 360 readings of a service, one gives its first value, and at most one corrects that.
    writes = Counter(key for keys in estimates_written(work) for key in keys)
    assert len(writes) == len(names)
    assert max(writes.values()) <= 2
    assert not work.calls
    assert not sim.jobs()


def test_new_work_avoids_the_host_of_a_measured_hog(sim, use):
    use["hog"] = lambda: Sample(0.01, 7 * G)
    sim.apply({"name": "hog", "memory": 0, "host": "a"})
    sim.run(40, tick=10)
    sim.apply(WEB | {"instances": 6})
    sim.run()
    assert Counter(host for _, host in sim.placed("web")) == {"b": 3, "c": 3}


def test_automatic_rebalancing_follows_a_rise_in_use_once(measured, use):
    sim = measured
    sim.operator.configure({"auto-rebalance": "yes", "rebalance-settle": 10})
    use["hog"] = lambda: Sample(0.01, 16 * M)
    sim.apply({"name": "hog", "memory": 0, "host": "a"})
    sim.run(120, tick=10)
    assert not sim.jobs()
    use["hog"] = lambda: Sample(4.0, 4 * G)
    sim.run(600, tick=10)
    assert sim.jobs() == [("rebalance", "done")]
    assert "a" not in dict(sim.placed("web")).values()


def test_a_value_outlasts_missing_samples_and_a_change_of_leader(measured, use, monkeypatch):
    sample = use.pop("web")
    measured.run(1200, tick=10)
    measured.change_leader()
    measured.run()
    use["web"], work = sample, Work(measured, monkeypatch)
    measured.run(120, tick=10)
    assert measured.snapshot().estimates == {"default.web": Size(250, 320 * M)}
    assert not estimates_written(work)


def test_a_value_reaches_snapshot_files_and_backups(measured, tmp_path):
    file = tmp_path / "snapshot.yaml"
    file.write_text(to_yaml(snapshot_document(measured.snapshot(), measured.now)))
    assert load_snapshot(file)[0].estimates == measured.snapshot().estimates
    backup = Copier(measured.store).take()
    assert backup.records["estimates/default.web"] == b'{"cpu":250,"memory":335544320}'


def test_only_what_is_unreserved_is_kept(measured):
    measured.apply(WEB | {"memory": "1G"})
    measured.run(20, tick=10)
    assert measured.snapshot().estimates == {"default.web": Size(cpu=250)}
    measured.apply(WEB | {"memory": "1G", "cpu": 1})
    measured.run(60, tick=10)
    assert not measured.snapshot().estimates


def test_a_removed_service_leaves_no_record(measured):
    measured.operator.command("remove", ["web"])
    measured.run(40, tick=10)
    assert not measured.store.read(["estimates/default.web"])


@pytest.mark.parametrize("data", [b"\xff", b'{"cpu":-1}', b'{"memory":9007199254740000}'])
def test_an_unreadable_record_is_rewritten(measured, data):
    key = "estimates/default.web"
    good = measured.store.read([key])[key]
    measured.store.commit([Put(key, data, good.version)])
    measured.run()
    assert measured.store.read([key])[key].data == good.data


def test_the_largest_samples_give_a_readable_record(sim, use):
    use["web"] = lambda: Sample(MAX_CORES, MAX_BYTES)
    sim.apply(WEB)
    sim.run(40, tick=10)
    assert sim.snapshot().estimates == {"default.web": Size(MAX_CORES * 1000, MAX_BYTES)}


def test_tasks_count_for_their_batch_service_but_a_one_off_container_does_not(sim, use):
    use["job"] = use["web"] = lambda: Sample(1.0, G)
    sim.apply({"name": "job", "memory": 0, "batch": {}}, WEB | {"instances": 0})
    sim.operator.start_one_off("web")
    sim.run(30, tick=5)
    assert len(sim.containers()) == 2
    assert sim.snapshot().estimates == {"default.job": Size(1000, G)}


def test_a_round_is_spread_over_cycles_and_reaches_every_service(sim, use, monkeypatch):
    monkeypatch.setattr(estimates, "_SERVICES_PER_STEP", 2)
    use |= {f"s{n}": lambda: Sample(0.1, G) for n in range(7)}
    sim.apply(*(WEB | {"name": name} for name in use))
    sim.run(3)
    work = Work(sim, monkeypatch)
    sim.run(40)
    assert [len(keys) for keys in estimates_written(work)] == [2, 2, 2, 1]
