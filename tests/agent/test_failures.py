"""Crashes, short outages and lost hosts, on a virtual clock."""

from itertools import pairwise
from unittest.mock import patch

import pytest

from serviced_sched.agent.leader.cycle import LeaderCycle
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.store import layout
from serviced_sched.store.election import LOCK
from serviced_sched.store.interface import Delete, Put, StoreUnavailable
from tests.support.builders import G, host
from tests.support.simulation import EPOCH

DATA = {"volumes": ["data:/data"]}


def states(sim, *names):
    return [row["state"] for row in sim.ps(*names)]


def test_an_outage_shorter_than_the_grace_period_restarts_nothing(sim):
    sim.apply({"name": "web", "instances": 5, "strategy": "pack"})
    sim.run()
    before = sim.containers()
    sim.kill_agent("a")
    sim.run(30)
    assert states(sim) == ["unreachable"] * 5
    sim.start_agent("a")
    sim.run(120)
    assert (sim.containers(), len(sim.starts("web"))) == (before, 5)
    assert [(row["state"], row["restarts"]) for row in sim.ps()] == [("running", 0)] * 5


def test_instances_move_when_the_grace_period_ends_and_old_ones_stop_when_the_host_returns(sim):
    sim.apply({"name": "web", "instances": 2})
    sim.run()
    sim.kill_agent("a")
    sim.run(59)
    assert sim.placed("web") == [(0, "a"), (1, "b")]
    sim.run(1)
    assert sim.placed("web") == [(0, "a"), (0, "c"), (1, "b")]
    sim.start_agent("a")
    sim.run()
    assert sim.placed("web") == [(0, "c"), (1, "b")]
    kinds = [event.kind for event in sim.events() if event.host == "a" and not event.service]
    assert kinds == ["unreachable", "lost", "ready"]


def test_a_lost_instance_that_could_not_be_replaced_is_not_restarted_when_its_host_returns(
    simulate,
):
    sim = simulate(["a", host("b", memory=G)])
    sim.apply({"name": "web", "memory": "4G"}, {"name": "db", "host": "a"} | DATA)
    sim.run()
    before = sim.containers()
    sim.kill_agent("a")
    sim.run(100)
    assert [(row["state"], row["host"]) for row in sim.ps()] == [
        ("unreachable", "a"),
        ("pending", None),
    ]
    sim.start_agent("a")
    sim.run()
    assert (sim.containers(), states(sim)) == (before, ["running"] * 2)


def test_a_new_leader_restarts_nothing_and_knows_which_hosts_are_lost(sim):
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    sim.kill_agent("a")
    sim.run(70)
    before = sim.containers()
    sim.change_leader()
    sim.run(5)
    assert sim.containers() == before
    assert sim.snapshot().is_lost("a")


def test_a_pending_instance_starts_when_room_appears(simulate):
    sim = simulate("a")
    sim.apply({"name": "big", "memory": "12G"})
    sim.run()
    assert [row["reason"] for row in sim.ps()] == ["a lacks 4G of the 12G of memory needed"]
    sim.add_host(host("b", memory=16 * G))
    sim.run()
    assert (sim.placed("big"), sim.snapshot().waiting) == ([(0, "b")], {})


def test_a_crash_loop_backs_off_through_a_leader_change_and_a_fix_starts_at_once(simulate):
    sim = simulate("a")
    sim.behave("bad", exits_after=5, exit_code=3)
    sim.apply({"name": "bad"})
    sim.run(1800)
    sim.change_leader()
    sim.start_agent("a")
    sim.run(1800)
    delays = [later - earlier - 5 for earlier, later in pairwise(sim.starts("bad"))]
    assert delays == [1, 2, 4, 8, 16, 32, 64, 128, 256, *[300] * 9]
    (row,) = sim.ps()
    assert (row["state"], row["exit_code"], row["restarts"]) == ("restarting", 3, 18)
    assert row["next_try"] == EPOCH + sim.starts("bad")[-1] + 305

    sim.apply({"name": "bad", "image": "fixed"})
    sim.run(0)
    assert (sim.starts("bad")[-1], states(sim)) == (3600, ["running"])


def test_a_long_run_resets_the_back_off_and_an_out_of_memory_kill_is_shown(simulate):
    sim = simulate("a")
    sim.behave("leaky", exits_after=90, exit_code=137, oom_killed=True)
    sim.apply({"name": "leaky"})
    sim.run(272)
    assert sim.starts("leaky") == [0, 91, 182]
    (row,) = sim.ps()
    assert row["oom_killed"]
    assert row["reason"] == "exited with code 137: killed for running out of memory"


def test_a_missing_image_is_a_visible_state_and_is_retried(simulate):
    sim = simulate("a")
    sim.behave("web", pullable=False)
    sim.apply({"name": "web"})
    sim.run(10)
    (row,) = sim.ps()
    assert (row["state"], row["reason"]) == ("failed", "cannot pull web: not found")
    assert row["next_try"] == EPOCH + 15
    sim.behave("web")
    sim.run(7)
    assert [(row["state"], row["reason"]) for row in sim.ps()] == [("running", "")]


def test_a_runtime_that_is_down_is_shown_and_avoided_and_its_containers_are_kept(sim):
    sim.apply({"name": "web"})
    sim.run()
    sim.runtimes["a"].down = True
    sim.run()
    sim.apply({"name": "new", "instances": 3})
    sim.run(100)
    assert (sim.snapshot().hosts["a"].state, states(sim, "web")) == ("degraded", ["unknown"])
    assert "a" not in dict(sim.placed("new")).values()
    sim.runtimes["a"].down = False
    sim.run()
    assert (states(sim, "web"), len(sim.starts("web"))) == (["running"], 1)


def test_a_stop_is_not_confirmed_while_the_runtime_is_down(sim):
    sim.apply({"name": "web"})
    sim.run()
    sim.runtimes["a"].down = True
    sim.operator.command("stop", ["web"])
    sim.run(100)
    assert not sim.services()["web"]["settled"]
    sim.runtimes["a"].down = False
    sim.run()
    assert (sim.containers(), sim.ps()) == ([], [])


def test_a_container_that_someone_removes_is_recreated(sim):
    sim.apply({"name": "web"})
    sim.run()
    (seen,) = sim.runtimes["a"].observe()
    sim.runtimes["a"].remove(seen.ref)
    sim.run()
    assert sim.placed("web") == [(0, "a")]


def test_only_an_explicit_newer_assignment_stops_a_container(sim):
    sim.apply({"name": "web"})
    sim.run()
    before, store, key = sim.containers(), sim.database.connect(), "assignments/a"
    cluster_id = sim.scheduler.cluster

    def write_document(data):
        record = store.read([key]).get(key)
        version = record and record.version
        store.commit([Delete(key, version) if data is None else Put(key, data, version)])
        sim.workers["a"][1].step(sim.now)
        first = sim.containers()
        sim.start_agent("a")
        return first, sim.containers()

    assert write_document(layout.encode(HostAssignments(0, cluster=cluster_id))) == (before, before)
    assert write_document(layout.encode(HostAssignments(99, 99, cluster="another"))) == (
        before,
        before,
    )
    assert write_document(b"not json") == (before, before)
    assert write_document(None) == (before, before)
    offered = sim.snapshot().reports["a"].ahead.fingerprint
    assert write_document(
        layout.encode(HostAssignments(99, 99, cluster=cluster_id, adopted=offered))
    ) == ([], [])


def test_an_unreadable_service_record_is_reported_and_harms_nothing(sim):
    sim.apply({"name": "web"})
    sim.run()
    sim.database.connect().commit([Put("services/default.web", b"{", 0)])
    sim.change_leader()
    sim.apply({"name": "other"})
    sim.run(400)
    assert (len(sim.containers()), list(sim.cache.corrupt)) == (2, ["services/default.web"])


def test_a_leader_interrupted_by_an_outage_still_logs_the_loss_of_its_lock(sim, caplog):
    sim.run()
    with (
        patch.object(LeaderCycle, "step", side_effect=StoreUnavailable),
        pytest.raises(StoreUnavailable),
    ):
        sim.turn()
    sim.store.commit([Delete(LOCK, sim.store.read([LOCK])[LOCK].version)])
    sim.run()
    assert caplog.text.count("no longer the leader") == 1
