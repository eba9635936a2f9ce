"""How data moves with its instances, and what is left when a move is interrupted."""

import pytest

from serviced_sched.model.errors import Blocked
from serviced_sched.model.mounts import anonymous_volume
from serviced_sched.model.storage import VolumeToMeasure
from serviced_sched.runtime.interface import RuntimeFailure
from tests.support.builders import G, host
from tests.support.fake_data import ROW_BYTES, FakeSender
from tests.support.fake_runtime import Behaviour
from tests.support.moving_data import (
    STAGES,
    deploy,
    run_to,
    sim_with_writers,  # noqa: F401
    stage,
    volumes,
)
from tests.support.simulation import Hang

DB = {"name": "db", "volumes": ["data:/data"]}


def fail_sending(sim, *, only_final=False, to="bc"):
    def on_send(_source, target, final):
        if target in to and (final or not only_final):
            raise RuntimeFailure("connection reset")

    sim.on_send = on_send


def hang(*_):
    raise Hang


def cancellations(sim):
    return [event for event in sim.events() if event.kind == "cancel-copy"]


def test_a_drain_carries_the_data_and_keeps_the_old_copy(sim):
    deploy(sim, DB)
    job = sim.drain("a")["job"]
    sim.run(10)
    assert sim.placed("db") == [(0, "b")]
    assert volumes(sim) == [("data", "b", "in use"), ("data", "a", "old")]
    report = sim.job(job)
    assert (report["state"], report["message"]) == ("done", "")
    assert report["copied_bytes"] == report["total_bytes"] > 0
    assert sim.runtimes["a"].data.rows["default", "data"]
    assert sim.runtimes["b"].data.locks == {}
    kinds = [event.kind for event in sim.events() if event.kind in ("copy", "switch")]
    assert kinds == ["copy", "switch"]


def test_a_dry_run_names_the_data_and_changes_nothing(sim):
    deploy(sim, DB)
    plan = sim.drain("a", dry_run=True)
    assert [(move["service"], move["to"]) for move in plan["moves"]] == [("db", "b")]
    assert [(row["volumes"], row["from"], row["to"]) for row in plan["data"]] == [
        (["data"], "a", "b")
    ]
    sim.run()
    assert volumes(sim) == [("data", "a", "in use")]


def test_without_moving_data_the_instance_blocks_the_drain(sim):
    deploy(sim, DB)
    [blocked] = sim.drain("a", move_data=False)["blocked"]
    assert blocked["reason"] == "its data is on a"
    sim.run(10)
    assert sim.placed("db") == [(0, "a")]


@pytest.mark.parametrize(
    ("mount", "words"),
    [
        ("/srv/db:/other", "path /srv/db is a bind mount"),
        ({"source": "x", "target": "/other", "driver": "zfs"}, "volume x has a driver"),
    ],
)
def test_data_that_is_not_the_clusters_own_blocks_with_the_reason(sim, mount, words):
    deploy(sim, DB | {"volumes": ["data:/data", mount]})
    [blocked] = sim.drain("a")["blocked"]
    assert words in blocked["reason"]
    sim.run(10)
    assert sim.placed("db") == [(0, "a")]
    assert {host for _, host, _ in volumes(sim)} == {"a"}


@pytest.mark.parametrize(
    "service",
    [
        {
            "volumes": [
                {
                    "source": anonymous_volume("db", "/own").source,
                    "target": "/own",
                    "per_instance": True,
                }
            ]
        },
        {"image": "declares"},
        {"volumes": [{"source": "own", "target": "/own", "name": "pg"}]},
        {"volumes": [{"source": "own", "target": "/own", "size": "1G"}]},
    ],
    ids=["anonymous", "image", "named in Docker", "disk"],
)
def test_each_kind_of_volume_moves(sim, service):
    sim.behave("declares", volumes=("/own",))
    stores = [{"name": "ssd", "path": "/ssd", "size": "10G"}]
    deploy(sim, {"name": "db"} | service, datastores=stores)
    before = len(sim.writers.written["/own", 0])
    sim.operator.reschedule("db", 0, "c")
    sim.run(10)
    assert sim.placed("db") == [(0, "c")]
    assert [state for *_, state in volumes(sim)] == ["in use", "old"]
    assert len(sim.writers.written["/own", 0]) > before


def test_services_that_share_volumes_move_together_to_a_host_that_fits_all(sim):
    size = {"memory": "3G"}
    deploy(
        sim,
        DB | size,
        {"name": "app", "volumes": ["data:/data", "more:/more"]} | size,
        {"name": "tail", "instances": 2, "volumes": ["more:/more"]},
        others=[host("b", memory=4 * G), host("c", memory=16 * G)],
    )
    plan = sim.operator.reschedule("tail", 1)
    assert [move["to"] for move in plan["moves"]] == ["c"] * 4
    sim.run(10)
    assert [where for _, where in sim.placed(None)] == ["c"] * 4
    assert sim.job(plan["job"])["state"] == "done"


def test_a_partner_that_is_pinned_keeps_the_group(sim):
    deploy(sim, DB, DB | {"name": "backup", "host": "a"})
    [blocked] = sim.operator.reschedule("db", 0)["blocked"]
    assert blocked["reason"].endswith("backup/0, which cannot move: it is pinned to a")


def test_replicas_with_their_own_data_move_one_at_a_time(sim):
    own = {"source": "own", "target": "/own", "per_instance": True}
    deploy(sim, {"name": "db", "instances": 3, "min_available": 2, "volumes": [own]})
    healthy = sim.watch_healthy("db")
    sim.drain("a")
    sim.run(30)
    assert "a" not in dict(sim.placed("db")).values()
    assert (min(healthy), healthy[-1]) == (2, 3)


def test_replicas_that_share_data_do_not_move_below_their_minimum(sim):
    deploy(sim, DB | {"instances": 2, "min_available": 1})
    reasons = {row["reason"] for row in sim.drain("a")["blocked"]}
    assert reasons == {
        "db must keep 1 available and has 2 ready, of which 2 must stop while volume data moves"
    }


def test_a_completed_partner_moves_without_running_again(sim):
    sim.behave("init", exits_after=1)
    deploy(sim, DB, DB | {"name": "init", "image": "init", "one_shot": True})
    sim.drain("a")
    sim.run(10)
    sim.change_leader()
    sim.run(10)
    assert sim.placed("db") == [(0, "b")]
    assert len(sim.starts("init")) == 1
    assert [(row["host"], row["state"]) for row in sim.ps("init")] == [("b", "completed")]


def test_a_drain_also_moves_the_data_of_a_stopped_service(sim):
    deploy(sim, DB)
    sim.operator.command("stop", ["db"])
    sim.run()
    job = sim.drain("a")["job"]
    sim.run(10)
    assert sim.job(job)["state"] == "done"
    assert volumes(sim) == [("data", "b", "unused"), ("data", "a", "old")]
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, "b")]


def test_the_bind_mount_of_a_stopped_service_stays_with_a_warning(sim):
    deploy(sim, {"name": "db", "volumes": ["/srv/db:/data"]})
    sim.operator.command("stop", ["db"])
    sim.run()
    plan = sim.drain("a")
    sim.run()
    assert sim.job(plan["job"])["state"] == "done"
    assert "keeps path /srv/db on a" in plan["warnings"][0]


def test_a_host_without_disk_space_or_rsync_is_not_a_target(sim):
    deploy(sim, DB, others="bcd")
    sim.runtimes["b"].data.disk_size = 10 * ROW_BYTES
    sim.runtimes["c"].data.problem = "rsync is not installed"
    sim.run(10)
    sim.workers["a"][1].transfers.begin_measuring(
        VolumeToMeasure(sim.snapshot().host_assignments["a"].volumes[0].id)
    )
    sim.run()
    reasons = [sim.operator.reschedule("db", 0, to)["blocked"][0]["reason"] for to in "bc"]
    assert reasons[0].startswith("b has 10M of free disk space, and the data needs")
    assert reasons[1] == "c cannot receive data: rsync is not installed"
    assert sim.drain("a")["moves"][0]["to"] == "d"


def test_a_target_that_turns_out_to_be_full_costs_no_pause(sim):
    deploy(sim, DB)
    sim.runtimes["b"].data.disk_size, sim.runtimes["b"].data.reports_free_space = ROW_BYTES, False
    sim.run(10)
    job = sim.operator.reschedule("db", 0, "b")["job"]
    sim.run(60)
    report = sim.job(job)
    assert report["state"] == "failed"
    assert "it has 1M of free disk space" in report["message"]
    assert len(sim.starts("db")) == 1
    assert volumes(sim) == [("data", "a", "in use")]
    assert (sim.runtimes["b"].stored, sim.runtimes["b"].data.locks) == ({}, {})


def test_a_drain_tries_another_host_after_failed_copies(sim):
    deploy(sim, DB)
    fail_sending(sim, only_final=True, to="b")
    job = sim.drain("a")["job"]
    sim.run(60)
    assert (sim.placed("db"), sim.job(job)["state"]) == ([(0, "c")], "done")


def test_a_drain_stops_pausing_the_instance_when_every_copy_fails(sim):
    deploy(sim, DB)
    fail_sending(sim, only_final=True)
    job = sim.drain("a")["job"]
    sim.run(120)
    assert (sim.placed("db"), len(sim.starts("db"))) == ([(0, "a")], 5)
    assert "connection reset" in sim.job(job)["blocked"][0]["reason"]
    sim.on_send = lambda *_: None
    sim.drain("a")
    sim.run(10)
    assert sim.job(job)["state"] == "done"


@pytest.mark.parametrize("at", STAGES)
def test_a_cancelled_drain_leaves_the_instance_running_on_all_its_data(sim, at):
    deploy(sim, DB)
    job = sim.drain("a")["job"]
    run_to(sim, at)
    sim.operator.cancel(job)
    sim.run(10)
    assert sim.placed("db") == [(0, "b" if at == "start" else "a")]
    assert len(volumes(sim)) == (2 if at == "start" else 1)
    assert stage(sim) is None


@pytest.mark.parametrize("at", STAGES)
@pytest.mark.parametrize("victim", ["a", "b", "leader"])
@pytest.mark.parametrize("away", [20, *(pytest.param(n, marks=pytest.mark.full) for n in (0, 200))])
def test_a_move_ends_well_after_a_crash(sim, at, victim, away):
    deploy(sim, DB, others="b")
    job = sim.drain("a")["job"]
    run_to(sim, at)
    if victim == "leader":
        sim.now += away
        sim.change_leader()
    else:
        sim.kill_agent(victim)
        sim.run(away, tick=5)
        if victim == "b" and at != "start" and away:
            assert sim.placed("db") == [(0, "a")]
        sim.start_agent(victim)
    sim.run(20)
    assert sim.placed("db") == [(0, "b")]
    assert volumes(sim) == [("data", "b", "in use"), ("data", "a", "old")]
    assert sim.job(job)["state"] == (
        "failed" if (at, victim, away) == ("start", "b", 200) else "done"
    )


def test_an_instance_that_fails_on_the_target_stops_the_job_and_keeps_its_data(sim):
    deploy(sim, DB, {"name": "other", "volumes": ["more:/more"]})
    job = sim.drain("a")["job"]
    run_to(sim, "start")
    for name in "bc":
        sim.runtimes[name].behaviours = {"db": Behaviour(exits_after=0.5, exit_code=1)}
    sim.run(30)
    report = sim.job(job)
    assert report["state"] == "failed"
    assert "Its data has moved to b and stays there" in report["message"]
    assert sim.placed("other") == [(0, "a")]
    sim.operator.uncordon("a")
    sim.operator.reschedule("db", 0, "a")
    sim.run(30)
    assert sim.placed("db") == [(0, "a")]


def test_moving_back_keeps_both_old_copies_until_they_are_removed(sim):
    deploy(sim, DB)
    for target in "ba":
        sim.operator.reschedule("db", 0, target)
        sim.run(10)
    assert volumes(sim) == [("data", "a", "in use"), ("data", "a", "old"), ("data", "b", "old")]
    assert sim.runtimes["a"].mounts("db") == [{"/data": "data.1"}]
    with pytest.raises(Blocked, match="is in use"):
        sim.operator.remove_volume("data", host="a")
    sim.operator.remove_volume("data", old=True)
    sim.run(10)
    assert volumes(sim) == [("data", "a", "in use")]
    assert list(sim.runtimes["a"].stored) == [("default", "data.1")]
    assert not any(runtime.data.locks for runtime in sim.runtimes.values())


def test_an_old_copy_is_not_used_even_when_the_data_is_gone(sim):
    deploy(sim, DB, others="b")
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    sim.invariants.clear()
    sim.kill_agent("b")
    del sim.runtimes["b"]
    sim.operator.remove_host("b", force=True)
    sim.run(10)
    assert sim.runtimes["a"].mounts("db") == [{"/data": "data.1"}]


def test_an_operator_can_go_back_to_the_old_copy(sim):
    deploy(sim, DB)
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    with pytest.raises(Blocked, match="add --old"):
        sim.operator.adopt_volume("data", host="a")
    with pytest.raises(Blocked, match="is in use"):
        sim.operator.adopt_volume("data", old=True)
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.operator.adopt_volume("data", old=True)
    sim.writers.written["/data"] = list(sim.runtimes["a"].data.rows["default", "data"])
    sim.run()
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, "a")]
    assert volumes(sim) == [("data", "a", "in use"), ("data", "b", "old")]


def test_an_incomplete_copy_is_kept_if_its_source_is_gone(sim):
    deploy(sim, DB, others="b")
    sim.drain("a")
    run_to(sim, "stop")
    sim.kill_agent("a")
    del sim.runtimes["a"]
    sim.invariants.clear()
    sim.operator.remove_host("a", force=True)
    sim.run(10)
    assert ("data", "b", "incomplete") in volumes(sim)
    assert sim.runtimes["b"].data.rows["default", "data"]
    assert sim.runtimes["b"].mounts("db") == [{"/data": "data.1"}]


def test_a_volume_of_the_same_name_on_the_target_is_left_alone(sim):
    deploy(sim, DB)
    sim.runtimes["b"].stored["default", "data"] = "other"
    sim.runtimes["b"].data.rows["default", "data"] = ["theirs"]
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    assert sim.runtimes["b"].mounts("db") == [{"/data": "data.1"}]
    assert sim.runtimes["b"].data.rows["default", "data"] == ["theirs"]


def test_a_new_sharer_during_the_pause_waits_and_follows_the_data(sim):
    deploy(sim, DB)
    sim.operator.reschedule("db", 0, "b")
    run_to(sim, "final")
    sim.apply(DB | {"name": "late"})
    sim.run(10)
    assert sim.placed("db") == sim.placed("late") == [(0, "b")]


def test_a_new_sharer_during_the_copy_joins_the_move(sim):
    deploy(sim, DB)
    fail_sending(sim)
    sim.operator.reschedule("db", 0, "b")
    sim.apply(DB | {"name": "late"})
    sim.run(3)
    assert sim.placed("late") == [(0, "a")]
    sim.on_send = lambda *_: None
    sim.run(20)
    assert sim.placed("db") == sim.placed("late") == [(0, "b")]


def test_a_long_copy_is_not_late_and_its_data_cannot_be_removed(sim):
    deploy(sim, DB)
    sim.on_send = hang
    job = sim.drain("a")["job"]
    sim.run(3000, tick=100)
    report = sim.job(job)
    assert (report["message"], report["blocked"]) == ("copying volume data to b", [])
    assert volumes(sim) == [("data", "a", "moving"), ("data", "b", "receiving")]
    with pytest.raises(Blocked, match=f"wait for job {job}"):
        sim.operator.remove_volume("data", old=True)


def test_a_long_copy_outlives_a_restart_of_its_target(sim):
    deploy(sim, DB, others="b")
    sim.on_send = hang
    sim.drain("a")
    sim.run(3000, tick=100)
    sim.start_agent("b")
    sim.run(30)
    assert (stage(sim), cancellations(sim)) == ("copy", [])


@pytest.mark.parametrize("at", ["copy", "final"])
def test_a_source_that_was_cut_off_goes_on_with_its_copy(sim, at):
    deploy(sim, DB, others="b")
    fail_sending(sim, only_final=at == "final")
    job = sim.drain("a")["job"]
    if at == "copy":
        sim.run(2)
    else:
        run_to(sim, at)
    copied = sim.job(job)["copied_bytes"]
    sim.cut("a")
    sim.run(60, tick=2)
    assert sim.job(job)["copied_bytes"] == copied
    sim.on_send = lambda *_: None
    sim.heal("a")
    sim.run(30)
    assert (sim.placed("db"), cancellations(sim)) == ([(0, "b")], [])


@pytest.mark.parametrize("progresses", [True, False])
def test_a_copy_that_often_breaks_goes_on_while_it_makes_progress(sim, monkeypatch, progresses):
    deploy(sim, DB, others="b")
    size, tries, send = (
        len(sim.runtimes["a"].data.rows["default", "data"]) * ROW_BYTES,
        [],
        FakeSender.send,
    )

    def break_often(self, destination, bandwidth, on_progress, *, final):
        tries.append(final)
        if len(tries) > 8:
            return send(self, destination, bandwidth, on_progress, final=final)
        on_progress(size * (len(tries) if progresses else 1) // 10)
        raise RuntimeFailure("connection reset")

    monkeypatch.setattr(FakeSender, "send", break_often)
    sim.drain("a")
    sim.run(100)
    assert (sim.placed("db"), len(cancellations(sim))) == ([(0, "b")], 0 if progresses else 1)


def test_a_repeated_drain_limits_the_copy_that_is_running(sim, monkeypatch):
    deploy(sim, DB, others="b")
    sim.on_send, limits = hang, []
    monkeypatch.setattr(FakeSender, "limit", lambda _, bandwidth: limits.append(bandwidth))
    sim.drain("a")
    sim.run(3)
    assert limits[-1] == 0
    sim.drain("a", bandwidth=5000)
    sim.run(3)
    assert limits[-1] == 5000


def test_a_dry_run_names_a_move_that_has_begun(sim):
    deploy(sim, DB)
    sim.on_send = hang
    job = sim.drain("a")["job"]
    sim.run(3)
    note = f"job {job} is already moving the data of default.data from a to b"
    assert sim.drain("a", dry_run=True)["warnings"] == [note]
    assert sim.operator.reschedule("db", 0, dry_run=True)["warnings"] == [note]
    assert sim.drain("c", dry_run=True)["warnings"] == []
    cancels = f"{note}; this drain cancels that move"
    assert sim.drain("b", dry_run=True)["warnings"] == [cancels]
    assert cancels in sim.drain("a", move_data=False, dry_run=True)["warnings"]
