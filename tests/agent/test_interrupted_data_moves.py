"""What happens when something else changes while data moves.

tests/simulation/test_moves.py has the cases that need slow threads, or a leader that dies half way.
"""

import io

import pytest

from serviced_sched.model.errors import BadInput, Blocked, NotFound
from serviced_sched.model.task import Volume
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store import backup
from serviced_sched.store.restore import restore
from tests.support.builders import host
from tests.support.moving_data import deploy, run_to, sim_with_writers, stage, volumes  # noqa: F401
from tests.support.operations import volumes_report
from tests.support.simulation import Hang

DB = {"name": "db", "volumes": ["data:/data"]}


def hang(*_):
    raise Hang


def refuse(*_):
    raise RuntimeFailure("connection reset")


def test_an_incomplete_copy_is_deleted_when_its_source_returns(sim):
    deploy(sim, DB, others="b")
    job = sim.drain("a")["job"]
    run_to(sim, "stop")
    sim.kill_agent("a")
    sim.operator.cancel(job)
    sim.run(5)
    assert ("data", "b", "incomplete") in volumes(sim)
    sim.change_leader()
    sim.start_agent("a")
    sim.run(5)
    assert volumes(sim) == [("data", "a", "in use")]
    assert (sim.runtimes["b"].stored, sim.runtimes["b"].data.locks) == ({}, {})


def test_an_incomplete_copy_outlives_a_new_host_of_its_sources_name(sim):
    deploy(sim, DB, others="b")
    job = sim.drain("a")["job"]
    run_to(sim, "stop")
    sim.kill_agent("a")
    sim.operator.cancel(job)
    sim.run(5)
    sim.invariants.clear()
    sim.operator.remove_host("a", force=True)
    sim.run(5)
    del sim.disks["a"]
    sim.add_host(host("a"))
    sim.run(5)
    assert ("data", "b", "incomplete") in volumes(sim)


def test_the_deletion_of_an_incomplete_copy_is_tried_again(sim, monkeypatch):
    deploy(sim, DB, others="b")
    job = sim.drain("a")["job"]
    run_to(sim, "stop")
    with monkeypatch.context() as patch:
        patch.setattr(sim.runtimes["b"], "remove_volume", refuse)
        sim.operator.cancel(job)
        sim.run(10)
        assert sim.runtimes["b"].stored
    sim.run(10)
    assert (volumes(sim), sim.runtimes["b"].stored) == ([("data", "a", "in use")], {})


def test_a_second_try_waits_for_the_usual_name_to_be_free(sim):
    deploy(sim, DB, others="b")
    sim.drain("a")
    run_to(sim, "final")
    sim.on_send = refuse
    run_to(sim, None)
    sim.on_send = lambda *_: None
    sim.run(10)
    assert sim.runtimes["b"].mounts("db") == [{"/data": "data"}]


def test_a_target_that_was_lost_during_the_first_copy_keeps_its_tries(sim):
    deploy(sim, DB, others="b")
    sim.on_send = refuse
    job = sim.drain("a")["job"]
    for _ in range(2):
        run_to(sim, "copy")
        sim.kill_agent("b")
        sim.run(80, tick=10)
        assert stage(sim) is None
        sim.start_agent("b")
    sim.on_send = lambda *_: None
    sim.run(10)
    assert (sim.job(job)["state"], len(sim.starts("db"))) == ("done", 2)


def test_a_move_ends_when_its_source_is_declared_dead(sim):
    deploy(sim, DB, others="b")
    job = sim.operator.reschedule("db", 0, "b")["job"]
    run_to(sim, "final")
    sim.kill_agent("a")
    sim.operator.declare_dead("a")
    sim.run(5)
    assert (stage(sim), sim.job(job)["state"]) == (None, "failed")
    assert sim.snapshot().host_assignments["b"].assignments == ()
    assert ("data", "b", "incomplete") in volumes(sim)


def test_a_move_ends_when_an_update_drops_the_volume(sim):
    deploy(sim, DB, others="b")
    sim.on_send = hang
    sim.drain("a")
    sim.run()
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.apply({"name": "db"})
    sim.operator.command("start", ["db"])
    sim.run(10)
    assert (stage(sim), volumes(sim)) == (None, [("data", "a", "unused")])


@pytest.mark.parametrize("is_scaled_down", [True, False])
def test_a_move_gives_up_if_its_instance_may_not_stop(sim, is_scaled_down):
    """It waits until the deadline for a replica that may come back."""
    own = {"source": "own", "target": "/own", "per_instance": True}
    sim.add_host(host("b"))
    deploy(sim, {"name": "db", "instances": 2, "min_available": 1, "volumes": [own]}, others="c")
    job = sim.operator.reschedule("db", 0, "c")["job"]
    run_to(sim, "copy")
    if is_scaled_down:
        sim.operator.scale("db", 1)
    else:
        sim.kill_agent(dict(sim.placed("db"))[1])
        sim.run(30, tick=10)
        assert stage(sim) == "copy"
        sim.run(600, tick=100)
    sim.run(5)
    assert (stage(sim), sim.job(job)["state"], len(sim.starts("db"))) == (None, "failed", 2)


def test_a_cancellation_starts_the_version_that_was_stopped(sim):
    """The new version needs a port that another service has on the source."""
    deploy(sim, DB, {"name": "web", "ports": ["80:80"]}, others="b")
    job = sim.operator.reschedule("db", 0, "b")["job"]
    run_to(sim, "stop")
    sim.apply(DB | {"image": "v2", "ports": ["80:80"]})
    sim.operator.cancel(job)
    sim.run(10)
    assert (sim.placed("db"), sim.images("db")) == ([(0, "a")], ["db"])


def test_replicas_whose_data_has_one_name_are_not_sent_to_one_host(sim):
    apart = {"name": "db", "instances": 2, "max_per_host": 1, "volumes": ["own:/own"]}
    sim.add_host(host("b"))
    deploy(sim, apart, others="c")
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.drain("a")
    sim.drain("b")
    sim.run(20)
    assert volumes(sim).count(("own", "c", "unused")) == 1
    sim.operator.uncordon("a")
    sim.operator.uncordon("b")
    sim.operator.command("start", ["db"])
    sim.run()
    assert len(sim.placed("db")) == 2


def test_a_move_does_not_hide_a_volume_that_its_target_has_gained(sim):
    deploy(sim, DB, others="b")
    sim.on_send = refuse
    sim.operator.reschedule("db", 0, "b")
    run_to(sim, "copy")
    sim.apply({"name": "node", "instances": "per-host", "volumes": ["data:/node"], "host": "b"})
    sim.run(2)
    sim.on_send = lambda *_: None
    sim.run(20)
    assert (sim.placed("db"), sim.placed("node")) == ([(0, "a")], [(0, "b")])
    assert volumes(sim) == [("data", "a", "in use"), ("data", "b", "in use")]


def test_the_old_copy_of_a_renamed_service_can_be_adopted(sim):
    vm = {"image": "vm", "volumes": [{"source": "own", "target": "/own", "size": "1G"}]}
    stores = [{"name": "ssd", "path": "/ssd", "size": "10G"}]
    deploy(sim, vm | {"name": "vm"}, datastores=stores, others="b")
    sim.operator.reschedule("vm", 0, "b")
    sim.run(10)
    sim.apply(vm | {"name": "guest"}, datastores=stores, prune=True)
    sim.run(10)
    sim.operator.command("stop", ["guest"])
    sim.run()
    sim.invariants.clear()
    sim.operator.adopt_volume("own", old=True)
    sim.operator.command("start", ["guest"])
    sim.run()
    assert sim.placed("guest") == [(0, "a")]
    assert volumes(sim) == [("own", "a", "in use"), ("own", "b", "old")]


def take_backup(sim):
    return backup.decode(io.BytesIO(backup.encode(backup.Copier(sim.store).take())), "backup")


def restore_and_restart(sim, saved, *, release=True):
    for name in list(sim.workers):
        sim.kill_agent(name)
    restore(sim.store, saved, replace=True)
    sim.change_leader()
    for name in sim.hosts:
        sim.start_agent(name)
    sim.run()
    if release:
        sim.operator.release_brake()
        sim.run(20)


@pytest.mark.parametrize("is_target_away", [False, True])
@pytest.mark.parametrize("at", ["copy", "stop", "final"])
def test_a_restore_does_not_unseal_a_source_whose_data_has_moved(sim, at, is_target_away):
    deploy(sim, DB, others="b")
    sim.operator.reschedule("db", 0, "b")
    run_to(sim, at)
    saved = take_backup(sim)
    run_to(sim, "start")
    sim.kill_agent("a")  # It never hears of the switch.
    sim.run()
    sim.operator.command("stop", ["db"])
    sim.run()
    restore_and_restart(sim, saved, release=False)
    if is_target_away:
        sim.kill_agent("b")
        sim.run()
    sim.operator.release_brake()
    sim.run(400)
    assert sim.placed("db") == []
    [report] = sim.snapshot().reports["a"].assignments.values()
    assert "choose the data with `volume adopt`" in report.message


def stored_as(sim):
    return sorted(
        (row["host"], row["location"], row["state"]) for row in volumes_report(sim.snapshot())
    )


def forget_a_round_trip(sim):
    """The data goes to b, and comes back under another name. The store then forgets both moves."""
    deploy(sim, DB, others="b")
    sim.operator.command("stop", ["db"])
    sim.run()
    saved = take_backup(sim)
    sim.operator.command("start", ["db"])
    sim.run()
    for target in "ba":
        sim.operator.reschedule("db", 0, target)
        sim.run(10)
    sim.operator.command("stop", ["db"])
    sim.run()
    restore_and_restart(sim, saved)
    assert stored_as(sim) == [
        ("a", "data", "locked"),
        ("a", "data.1", "unrecorded"),
        ("b", "data", "locked"),
    ]


@pytest.mark.parametrize("on", ["a", None])
def test_adopting_after_a_restore_finds_the_data_under_a_numbered_name(sim, on):
    forget_a_round_trip(sim)
    sim.operator.adopt_volume("data", host=on)
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, "a")]
    assert stored_as(sim) == [
        ("a", "data", "old"),
        ("a", "data.1", "in use"),
        ("b", "data", "locked"),
    ]
    sim.operator.remove_volume("data", old=True)
    sim.run(10)
    assert stored_as(sim) == [("a", "data.1", "in use")]
    assert [list(sim.runtimes[name].data.locks) for name in "ab"] == [[], []]


def test_a_forgotten_old_copy_is_adopted_only_on_purpose(sim):
    forget_a_round_trip(sim)
    with pytest.raises(Blocked, match="adopt the data on a, or add --old --host b to use it"):
        sim.operator.adopt_volume("data", host="b")
    with pytest.raises(NotFound, match="no old copy there"):
        sim.operator.adopt_volume("data", host="a", old=True, location="data.1")
    sim.invariants.clear()
    sim.operator.adopt_volume("data", host="b", old=True)
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, "b")]


def test_removing_a_volume_that_has_the_usual_name_leaves_the_data_beside_it(sim):
    deploy(sim, DB, others="b")
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    sim.operator.command("stop", ["db"])
    app = volumes_report(sim.snapshot())[0]["app"]
    sim.runtimes["b"].data.create(app, Volume("volume", "data.7", "/"))
    sim.run(10)
    with pytest.raises(BadInput, match=r"b has volume data as data, data\.7; choose one"):
        sim.operator.remove_volume("data", host="b")
    sim.operator.remove_volume("data", host="b", location="data.7")
    sim.run(10)
    assert stored_as(sim) == [("a", "data", "old"), ("b", "data", "unused")]


def test_a_deleted_lock_of_an_old_copy_comes_back(sim):
    deploy(sim, DB, others="b")
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    locks = sim.runtimes["a"].data.locks
    before = dict(locks)
    locks.clear()
    sim.run(610)
    assert locks == before != {}


def test_adopting_after_a_restore_takes_the_instance_off_the_other_record(sim):
    deploy(sim, DB, others="b")
    saved = take_backup(sim)
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.kill_agent("a")
    sim.cut("b")  # Only this worker remembers the move.
    restore(sim.store, saved, replace=True)
    sim.change_leader()
    sim.start_agent("a")
    sim.heal("b")
    sim.run()
    sim.operator.command("stop", ["db"])
    sim.operator.release_brake()
    sim.run()
    sim.operator.adopt_volume("data", host="b")
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, "b")]


def test_adopting_after_a_restore_gives_no_replica_the_data_of_another(sim):
    sim.add_host(host("b"))
    deploy(
        sim, {"name": "db", "instances": 2, "max_per_host": 1, "volumes": ["own:/own"]}, others="c"
    )
    before, saved = dict(sim.placed("db")), take_backup(sim)
    sim.operator.reschedule("db", 1, "c")
    sim.run(10)
    restore_and_restart(sim, saved)
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.operator.adopt_volume("own", host="c")
    sim.operator.remove_volume("own", host=before[1])
    sim.run()
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, before[0]), (1, "c")]


def test_after_a_restore_an_instance_is_not_counted_twice_on_its_target(sim):
    deploy(sim, DB, others="b")
    job = sim.operator.reschedule("db", 0, "b")["job"]
    run_to(sim, "copy")
    saved = take_backup(sim)
    sim.operator.cancel(job)
    sim.run()
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    restore_and_restart(sim, saved, release=False)
    assert [each.goal for each in sim.snapshot().host_assignments["b"].assignments] == ["run"]


def test_going_back_to_an_old_copy_takes_the_volumes_that_moved_with_it(sim):
    deploy(sim, DB, {"name": "app", "volumes": ["data:/data", "more:/more"]}, others="b")
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    sim.invariants.clear()
    for back in "ab":
        sim.operator.command("stop", ["db", "app"])
        sim.run()
        adopted = sim.operator.adopt_volume("data", old=True)["volumes"]
        assert [row["name"] for row in adopted] == ["data", "more"]
        sim.operator.command("start", ["db", "app"])
        sim.run()
        assert sim.placed(None) == [(0, back)] * 2


def restore_with_a_ahead(sim, saved):
    """Only the worker on a remembers anything since the backup. It must have been cut off."""
    sim.kill_agent("b")
    restore(sim.store, saved, replace=True)
    sim.change_leader()
    sim.heal("a")
    sim.start_agent("b")
    sim.run()
    sim.operator.release_brake()
    sim.run(10)


@pytest.mark.parametrize("is_second_try", [False, True])
def test_an_old_copy_shows_where_the_data_is_if_its_new_host_has_forgotten(sim, is_second_try):
    deploy(sim, DB, others="b")
    saved = take_backup(sim)
    if is_second_try:
        job = sim.operator.reschedule("db", 0, "b")["job"]
        run_to(sim, "copy")
        saved = take_backup(sim)
        sim.operator.cancel(job)
        sim.run()
    sim.operator.reschedule("db", 0, "b")
    sim.run(10)
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.cut("a")
    restore_with_a_ahead(sim, saved)
    assert sim.placed("db") == [(0, "b")]
    assert volumes(sim) == [("data", "b", "in use"), ("data", "a", "old")]


def test_a_source_that_missed_the_switch_stays_sealed_after_a_restore(sim):
    deploy(sim, DB, others="b")
    saved = take_backup(sim)
    sim.operator.reschedule("db", 0, "b")
    run_to(sim, "start")
    sim.cut("a")
    sim.run()
    sim.operator.command("stop", ["db"])
    sim.run()
    restore_with_a_ahead(sim, saved)
    assert sim.placed("db") == []
    assert sim.runtimes["a"].data.locks


def test_a_drain_stays_open_while_idle_data_waits_for_its_turn(sim):
    deploy(sim, DB, others="b")
    sim.operator.command("stop", ["db"])
    sim.run()
    job = sim.drain("a")["job"]
    run_to(sim, "final")
    sim.on_send = refuse
    run_to(sim, None)
    sim.on_send = lambda *_: None
    sim.run(10)
    assert (sim.job(job)["state"], volumes(sim)[0]) == ("done", ("data", "b", "unused"))


@pytest.mark.parametrize("at", ["copy", "final"])
def test_an_instance_whose_move_a_restore_has_forgotten_runs_on_and_says_what_to_do(sim, at):
    deploy(sim, DB, others="b")
    job = sim.drain("a")["job"]
    run_to(sim, at)
    saved = take_backup(sim)
    sim.run(10)
    restore_and_restart(sim, saved)
    assert sim.job(job)["state"] == "done"
    sim.operator.uncordon("a")
    sim.run(10)
    [row] = sim.ps("db")
    assert (row["host"], row["state"], len(sim.starts("db"))) == ("b", "running", 2)
    assert row["reason"].endswith("run `volume adopt data --host b`")
    sim.operator.adopt_volume("data", host="b")
    sim.run(10)
    assert [(row["host"], row["outdated"]) for row in sim.ps("db")] == [("b", False)]
