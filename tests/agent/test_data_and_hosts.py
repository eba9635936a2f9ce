"""How instances stay with their data, how per-host services follow hosts, and host faults."""

from math import inf

from msgspec.structs import replace

from serviced_sched.store.interface import Delete
from tests.support import simulation
from tests.support.builders import host

DB = {"name": "db", "volumes": ["data:/data"]}
LOG = {"name": "log", "instances": "per-host"}


def stop_and_start(sim, name):
    for verb in ("stop", "start"):
        sim.operator.command(verb, [name])
        sim.run()


def test_an_instance_returns_to_its_disposable_data_while_the_host_has_room(sim):
    sim.apply(DB | {"disposable_data": True})
    sim.run()
    sim.apply({"name": "filler", "host": "a"})
    stop_and_start(sim, "db")
    assert sim.placed("db") == [(0, "a")]


def test_an_instance_that_never_ran_is_tied_to_no_host(sim):
    sim.behave("typo", pullable=False)
    sim.apply(DB | {"image": "typo"})
    sim.run()
    sim.operator.command("remove", ["db"])
    sim.run()
    sim.apply(DB | {"host": "b"})
    sim.run()
    assert sim.placed("db") == [(0, "b")]


def test_a_later_failed_start_keeps_the_volume_record(sim):
    sim.apply(DB)
    sim.run()
    sim.behave("typo", pullable=False)
    sim.operator.command("stop", ["db"])
    sim.run()
    sim.apply(DB | {"image": "typo"})
    stop_and_start(sim, "db")
    sim.operator.command("stop", ["db"])
    sim.run()
    (record,) = sim.snapshot().host_assignments["a"].volumes
    assert (record.users, record.exists) == ((("default.db", 0),), True)


def test_a_per_host_instance_with_a_volume_keeps_its_index(simulate):
    sim = simulate("bc")
    sim.apply(LOG | {"volumes": [{"source": "data", "target": "/data", "per_instance": True}]})
    sim.run()
    sim.add_host(host("a"))
    sim.run()
    stop_and_start(sim, "log")
    assert sim.placed("log") == [(0, "b"), (1, "c"), (2, "a")]


def test_a_mistyped_pool_stops_no_per_host_instance_and_says_so(sim):
    sim.apply(LOG)
    sim.run()
    before = sim.containers()
    sim.apply(LOG | {"pool": "defualt", "image": "v2"})
    sim.run()
    assert sim.containers() == before
    assert "pool defualt has no hosts; did you mean default?" in sim.services()["log"]["reason"]


def test_restarting_a_per_host_service_moves_it_to_its_new_pool(simulate):
    sim = simulate(["a", host("b", pool="edge")])
    sim.apply(LOG)
    sim.run()
    sim.apply({"name": "log", "pool": "edge"})
    sim.operator.command("restart", ["log"])
    sim.run()
    assert [where for _, where in sim.placed("log")] == ["b"]


def test_a_per_host_service_settles_without_a_lost_host_and_is_not_restarted_on_its_return(sim):
    sim.apply(LOG)
    sim.run()
    before = sim.containers()
    sim.kill_agent("a")
    sim.run(70)
    assert (sim.services()["log"]["settled"], sim.services()["log"]["wanted"]) == (True, 2)
    sim.start_agent("a")
    sim.run()
    assert sim.containers() == before


def test_an_instance_whose_runtime_is_no_longer_offered_does_not_count_as_stopped(sim):
    sim.apply({"name": "web"})
    sim.run()
    sim.hosts["a"] = replace(sim.hosts["a"], runtimes=("process",))
    sim.start_agent("a")
    sim.operator.command("restart", ["web"])
    sim.run()
    assert sim.placed("web") == [(0, "a")]
    assert sim.ps()[0]["reason"] == "restart the agent on a with --runtime docker"


def test_a_host_whose_document_was_deleted_keeps_what_it_runs(sim):
    for name in ("one", "two"):
        sim.apply({"name": name, "host": "a"})
        sim.run()
    sim.store.commit([Delete("assignments/a", 1)])
    sim.change_leader()
    sim.run()
    assert len(sim.containers()) == len(sim.snapshot().host_assignments["a"].assignments) == 2
    assert sim.snapshot().restored


def test_a_hanging_pull_does_not_block_other_images(simulate, monkeypatch):
    sim = simulate("a")
    prepare = sim.runtimes["a"].prepare

    def hang_on_slow(task):
        if task.image == "slow":
            raise simulation.Hang
        prepare(task)

    monkeypatch.setattr(sim.runtimes["a"], "prepare", hang_on_slow)
    sim.apply({"name": "slow", "instances": 20, "memory": 0}, {"name": "web"})
    sim.run()
    assert sim.placed("web") == [(0, "a")]


def test_every_instance_on_a_crowded_host_gets_its_health_checked(simulate):
    sim = simulate("a")
    checked = {"memory": 0, "healthcheck": {"test": "true", "interval": 1}}
    sim.apply({"name": "many", "instances": 100} | checked, {"name": "last"} | checked)
    sim.run(10)
    sim.behave("last", healthy_after=inf)
    sim.run(30)
    assert sim.ps("last")[0]["health"] == "unhealthy"
