"""The leader's work follows what has changed. It is counted, never timed."""

from collections import Counter

import pytest
from msgspec.structs import replace

from serviced_sched.agent.leader import network_index, view
from serviced_sched.planning import place, planner
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put, folder_of
from tests.support.builders import G, host


class Work:
    """Counts what the leader does from now on."""

    def __init__(self, sim, monkeypatch):
        self.calls, self.commits = Counter(), []
        for module, name in ((view, "Planner"), (planner, "reconcile"), (place, "choose")):
            monkeypatch.setattr(module, name, self._counted(name, getattr(module, name)))
        commit = sim.scheduler.store.commit

        def recorded(operations):
            self.commits.append([each.key for each in operations if isinstance(each, Put)])
            commit(operations)

        monkeypatch.setattr(sim.scheduler.store, "commit", recorded)

    def written(self):
        return Counter(folder_of(key) for keys in self.commits for key in keys)

    def _counted(self, name, function):
        def counted(*arguments):
            self.calls[name] += 1
            return function(*arguments)

        return counted


@pytest.fixture
def busy(simulate):
    sim = simulate([host(f"h{n}") for n in range(20)])
    sim.apply(*({"name": f"s{n}", "instances": 2} for n in range(30)))
    sim.run()
    assert len(sim.containers()) == 60
    return sim


def report_load(sim, name, load):
    key = layout.key(layout.STATUS, name)
    version = sim.store.read([key])[key].version
    report = replace(sim.snapshot().reports[name], load=load)
    sim.store.commit([Put(key, layout.encode(report), version)])


def test_one_more_service_writes_one_document_and_its_networks_record_together(busy, monkeypatch):
    work = Work(busy, monkeypatch)
    busy.apply({"name": "more"})
    busy.run()
    assert len(work.commits) == 2  # The second is the event of its start.
    assert work.written() == {"assignments": 1, "networks": 1, "events": 2}
    assert work.calls == {"reconcile": 1, "choose": 1}


def test_a_burst_of_services_rewrites_a_large_networks_record_once_per_interval(busy, monkeypatch):
    def listed():
        with busy.cache.current() as cache:
            return len(cache.table(records.NETWORKS)["default.default"].services)

    monkeypatch.setattr(network_index, "LARGE_NETWORK", 30)
    work, interval = Work(busy, monkeypatch), network_index.LARGE_NETWORK_INTERVAL
    for number in range(5):
        busy.apply({"name": f"more{number}"})
        busy.run(0)
    assert (len(busy.containers()), work.written()["networks"], listed()) == (65, 1, 31)
    assert busy.leader.sleep_time(5) == interval
    busy.run(interval, tick=interval)
    assert (work.written()["networks"], listed(), busy.leader.sleep_time(5)) == (2, 35, 5)


def test_one_more_instance_takes_one_document(busy, monkeypatch):
    work = Work(busy, monkeypatch)
    busy.operator.scale("s0", 3)
    busy.run()
    assert len(work.commits) == 2  # the second is the event of its start
    assert work.written() == {"assignments": 1, "events": 2}
    assert work.calls == {"reconcile": 1, "choose": 1}


def test_many_instances_share_a_commit_and_each_host_is_written_once(sim, monkeypatch):
    sim.run()
    work = Work(sim, monkeypatch)
    sim.apply(*({"name": f"s{n}", "instances": 6, "memory": "1M"} for n in range(5)))
    sim.run()
    documents = ["assignments/a", "assignments/b", "assignments/c"]
    assert work.commits[0] == [*documents, "events/leader-0", "networks/default.default"]
    assert work.written()["assignments"] == 3
    assert work.calls == {"reconcile": 5, "choose": 5}


def test_reports_of_load_cause_no_planning_and_no_write(busy, monkeypatch):
    work = Work(busy, monkeypatch)
    for name in busy.hosts:
        report_load(busy, name, 0.5)
        busy.leader.step(busy.scheduler.cluster)
    assert {report.load for report in busy.leader_cache.snapshot.reports.values()} == {0.5}
    assert (work.calls, work.commits) == ({}, [])


def test_a_report_wakes_the_leader_only_while_it_waits_for_one(busy, monkeypatch):
    busy.apply({"name": "large", "memory": "7G"})
    busy.run()
    wakes = []
    monkeypatch.setattr(busy.leader_cache._feed._inner, "wake", lambda: wakes.append(True))
    report_load(busy, "h0", 0.25)
    assert not wakes
    busy.apply({"name": "s0", "instances": 2, "image": "v2"})
    busy.leader.step(busy.scheduler.cluster)
    wakes.clear()
    report_load(busy, "h0", 0.5)
    assert wakes


def test_a_brief_disconnection_concerns_only_the_services_on_that_host(busy, monkeypatch):
    services = {
        assignment.service for assignment in busy.snapshot().host_assignments["h0"].assignments
    }
    work = Work(busy, monkeypatch)
    busy.cut("h0")
    busy.run()
    busy.heal("h0")
    busy.run()
    assert work.calls == {"reconcile": 2 * len(services)}
    assert work.written().keys() == {"events"}


def test_a_host_that_joins_concerns_only_the_services_that_wait(busy, monkeypatch):
    busy.apply({"name": "large", "memory": "12G"})
    busy.run()
    work = Work(busy, monkeypatch)
    busy.add_host(host("big", memory=16 * G))
    busy.run()
    assert work.calls == {"reconcile": 1, "choose": 1}
    assert [each.host for each in busy.snapshot().assignments() if "large" in each.service] == [
        "big"
    ]


def test_a_new_leader_looks_at_no_service_that_is_complete(busy, monkeypatch):
    busy.change_leader()
    work = Work(busy, monkeypatch)
    busy.run()
    assert work.calls == {"Planner": 1}
    assert work.written().keys() == {"leader", "events"}


def test_a_service_that_has_no_room_is_tried_again_only_after_a_change(busy, monkeypatch):
    busy.apply({"name": "large", "memory": "7G"})
    busy.run()
    work = Work(busy, monkeypatch)
    busy.run(20)
    assert work.calls["choose"] == 0
    busy.operator.command("remove", [], "default")
    busy.apply({"name": "large", "memory": "7G"})
    busy.run()
    assert len(busy.containers()) == len(busy.containers("large")) == 1


def test_the_leader_waits_out_a_rush_of_commands_for_half_a_second_at_most(sim):
    sim.run()
    sim.leader.is_rushed = lambda: True
    sim.apply({"name": "web"})
    sim.run(0.375, tick=0.125)
    assert not any(sim.snapshot().assignments())
    sim.run(0.125, tick=0.125)
    assert len(list(sim.snapshot().assignments())) == 1


def test_a_command_uses_the_running_totals_of_the_services(busy, monkeypatch):
    monkeypatch.delattr("serviced_sched.model.limits._exact_totals")
    busy.apply({"name": "agent", "instances": "per-host", "memory": "1M"})
    busy.operator.scale("s0", 5)
    busy.operator.command("remove", ["s1"])
    busy.run()
    assert busy.snapshot().totals is None
    assert busy.cache.snapshot.totals == (28 * 2 + 5, 1, 30)
