"""One-off runs: one container with a service's settings, which never runs twice."""

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.model.run import LEASE
from serviced_sched.operations import runs
from serviced_sched.planning.runs.derive import Overrides
from tests.support.runs import show_run, task_starts

RUN = "default.db.run-1"


def start(sim, service="db", detach=True, **overrides):
    request = runs.OneOffRequest(service, Overrides(**overrides), detach)
    return sim.operator.run(runs.start_one_off, request)["id"]


def container_of(sim, key):
    [found] = [
        (host, ref, copy.task)
        for host, runtime in sim.runtimes.items()
        for ref, copy in runtime._copies.items()
        if ref.service == key
    ]
    return found


def finish(sim, key, exit_code):
    host, ref, _ = container_of(sim, key)
    sim.runtimes[host].crash(ref, exit_code)


def test_it_runs_beside_the_instance_whose_volume_it_uses_and_is_then_removed(sim):
    db = {"name": "db", "volumes": ["data:/data"], "ports": ["5432:5432"], "max_per_host": 1}
    sim.apply({"name": "other"}, db | {"environment": {"A": "1"}, "aliases": ["pg"]})
    sim.run()
    before = sim.containers("db")
    assert start(sim, command=["psql"], environment={"B": "2"}, stdin=True) == RUN
    sim.run()
    host, _, task = container_of(sim, RUN)
    assert host == before[0][1]
    assert (task.command, task.ports, task.aliases) == (("psql",), (), ())
    assert task.container.stdin_open
    assert {"A": "1", "B": "2", "SERVICED_SCHED_SERVICE": "db"}.items() <= task.environment.items()
    assert list(sim.services()) == ["db", "other"]
    assert [row["service"] for row in sim.ps("db")] == ["db", "db.run-1"]

    finish(sim, RUN, 3)
    sim.run()
    row = show_run(sim, RUN)
    assert (row["state"], row["exit_code"], row["reason"]) == ("failed", 3, "exited with code 3")
    assert (sim.containers(), len(task_starts(sim))) == (
        sorted(before + sim.containers("other")),
        1,
    )
    assert RUN not in sim.snapshot().services
    [record] = sim.snapshot().host_assignments[host].volumes
    assert record.users == (("default.db", 0),)


def test_it_works_for_a_stopped_service_and_says_what_it_waits_for(sim):
    sim.apply({"name": "cache"}, {"name": "db", "depends_on": ["cache"], "launch": "manual"})
    sim.operator.command("stop", ["cache"], None)
    start(sim)
    sim.run()
    assert show_run(sim, RUN)["reason"] == "waiting for cache, which is stopped"
    second = start(sim, no_deps=True)
    sim.run()
    assert [show_run(sim, key)["state"] for key in (RUN, second)] == ["pending", "running"]


def test_its_container_is_kept_for_its_client_until_that_has_gone(sim):
    sim.apply({"name": "db"})
    start(sim, detach=False)
    sim.run()
    finish(sim, RUN, 0)
    events = len(sim.events("operator"))
    for _ in range(3):
        sim.run(LEASE - 10, tick=10)
        sim.operator.run(runs.renew_run, runs.ChangeRunRequest(RUN))
    assert (show_run(sim, RUN)["exit_code"], len(sim.containers(state="exited"))) == (0, 1)
    assert len(sim.events("operator")) == events
    sim.run(LEASE + 10, tick=10)
    assert (show_run(sim, RUN)["state"], sim.containers(state="exited")) == ("succeeded", [])


def test_it_is_cancelled_when_its_client_has_gone(sim):
    sim.apply({"name": "db", "instances": 0})
    start(sim, detach=False)
    sim.run(LEASE + 10, tick=10)
    assert (show_run(sim, RUN)["reason"], sim.containers()) == ("its client has gone", [])


@pytest.mark.parametrize("fault", ["lost", "reboot", "pruned", "agent stopped"])
def test_it_never_runs_a_second_time(sim, fault):
    sim.apply({"name": "db", "instances": 0})
    start(sim)
    sim.run()
    host, ref, _ = container_of(sim, RUN)
    if fault == "lost":
        sim.kill_agent(host)
    elif fault == "reboot":
        sim.runtimes[host].shut_down()
    elif fault == "pruned":
        sim.runtimes[host].remove(ref)
    else:
        sim.workers[host][1].stop_all()
        sim.start_agent(host)
    sim.run(120, tick=10)
    assert (show_run(sim, RUN)["state"], len(task_starts(sim))) == ("failed", 1)
    assert RUN not in sim.snapshot().services


def test_an_image_that_cannot_be_pulled_ends_it(sim):
    sim.behave("db", pullable=False)
    sim.apply({"name": "db", "instances": 0})
    start(sim)
    sim.run(10)
    assert show_run(sim, RUN)["reason"] == "cannot pull db: not found"
    assert show_run(sim, RUN)["state"] == "failed"


def test_commands_for_services_leave_it_alone(sim):
    sim.apply({"name": "db"})
    start(sim)
    sim.run()
    with pytest.raises(BadInput, match="is a run; name its service"):
        sim.operator.command("restart", [RUN], None)
    sim.operator.command("restart", [], "default")
    sim.apply({"name": "db", "command": "new"}, prune=True)
    sim.run(20)
    assert (show_run(sim, RUN)["state"], len(task_starts(sim))) == ("running", 1)
    sim.operator.command("remove", ["db"], None)
    sim.run()
    assert (sim.containers(), sim.snapshot().services) == ([], {})


NAS = [{"name": "nas", "path": "/nas", "size": "1T", "shared": True}]
ON_NAS = {"name": "db", "volumes": [{"source": "data", "target": "/data", "size": "2G"}]}


def test_a_service_does_not_start_while_its_one_off_run_writes_its_shared_disk(sim):
    sim.apply(ON_NAS, datastores=NAS)
    sim.run()
    sim.operator.command("stop", ["db"], None)
    sim.run()
    start(sim)
    sim.run()
    sim.operator.command("start", ["db"], None)
    sim.run()
    assert not sim.containers("db")
    assert sim.ps("db")[0]["reason"] == "waiting for db.run-1, which uses its storage"

    finish(sim, RUN, 0)
    sim.run()
    assert len(sim.containers("db")) == 1


def test_one_off_runs_share_a_disk_only_on_the_host_of_its_instance(sim):
    sim.apply(ON_NAS, datastores=NAS)
    sim.run()
    beside = [start(sim), start(sim)]
    sim.run()
    assert {container_of(sim, key)[0] for key in beside} == {sim.containers("db")[0][1]}

    for key in beside:
        finish(sim, key, 0)
    sim.operator.command("stop", ["db"], None)
    sim.run()
    alone = [start(sim), start(sim)]
    sim.run()
    assert sorted(show_run(sim, key)["state"] for key in alone) == ["pending", "running"]


def test_a_one_off_run_starts_beside_instances_that_all_write_one_share(sim):
    options = {"type": "nfs", "o": "addr=nas", "device": ":/files"}
    share = {"source": "files", "target": "/files", "driver_opts": options}
    sim.apply({"name": "db", "instances": 2, "volumes": [share]})
    sim.run()
    key = start(sim)
    sim.run()
    assert show_run(sim, key)["state"] == "running"


def test_a_drain_does_not_move_a_shared_disks_writer_away_from_its_one_off_run(sim):
    sim.apply(ON_NAS, datastores=NAS)
    sim.run()
    start(sim)
    sim.run()
    [before] = sim.containers("db")
    sim.operator.drain(before[1])
    sim.run(30)
    assert sim.containers("db") == [before]

    finish(sim, RUN, 0)
    sim.run(30)
    [after] = sim.containers("db")
    assert after[1] != before[1]
