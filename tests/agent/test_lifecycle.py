"""Start order, replacement and data, on a virtual clock."""

from math import inf

import pytest

from serviced_sched.store import event_log
from tests.support.builders import host

CHECKED = {"healthcheck": {"test": "true"}}
DATA = {"volumes": ["data:/data"]}


def test_a_dependant_waits_for_health_starts_once_and_outlives_a_restart_of_its_dependency(sim):
    sim.behave("db", healthy_after=30)
    sim.apply({"name": "api", "depends_on": ["db"]}, {"name": "db"} | CHECKED)
    sim.run(29)
    assert [(row["state"], row["reason"]) for row in sim.ps("api")] == [
        ("pending", "waiting for db to be healthy")
    ]
    sim.run(5)
    assert sim.starts("api") == [31]
    sim.operator.command("restart", ["db"])
    sim.run(60)
    assert (len(sim.starts("db")), sim.starts("api"), sim.removals("api")) == (2, [31], [])


def test_levels_start_in_order_with_zero_last_and_stop_and_pause_in_reverse(simulate):
    sim = simulate("a")
    sim.apply(
        {"name": "last"}, {"name": "second", "start_level": 2}, {"name": "first", "start_level": 1}
    )
    order = ["default.first", "default.second", "default.last"]
    sim.run()
    assert [ref.service for _, ref in sim.runtimes["a"].starts] == order
    for verb in ("pause", "start", "stop"):
        sim.operator.command(verb, [], "default")
        sim.run()
    for kind, expected in (("pause", order[::-1]), ("resume", order), ("stop", order[::-1])):
        assert [event.service for event in sim.events() if event.kind == kind] == expected


def test_a_level_that_cannot_start_holds_up_the_next_for_ten_minutes(sim):
    sim.behave("first", pullable=False)
    sim.apply({"name": "first", "start_level": 1}, {"name": "second", "start_level": 2})
    sim.run(595, tick=5)
    assert [row["reason"] for row in sim.ps("second")] == [
        "waiting for first (start level 1) to start"
    ]
    sim.run(10)
    assert sim.starts("second") == [600]


def test_dependants_stop_before_their_dependency(simulate):
    sim = simulate("a")
    sim.apply({"name": "db"}, {"name": "api", "depends_on": ["db"]})
    sim.run()
    sim.operator.command("remove", [], "default")
    sim.run()
    assert [ref.service for _, ref in sim.runtimes["a"].removals] == ["default.api", "default.db"]
    assert sim.snapshot().services == {}


def test_pausing_keeps_the_containers(sim):
    sim.apply({"name": "web", "instances": 2} | CHECKED)
    sim.run()
    before = sim.containers()
    sim.operator.command("pause", ["web"])
    sim.run(100)
    assert sim.containers(state="paused") == before
    sim.operator.command("start", ["web"])
    sim.run()
    assert (sim.containers(), sim.services()["web"]["ready"]) == (before, 2)


@pytest.mark.parametrize("leader_changes", [False, True])
def test_a_changed_definition_replaces_instances_one_at_a_time(sim, leader_changes):
    sim.behave("v2", healthy_after=10)
    sim.apply({"name": "web", "instances": 4} | CHECKED)
    sim.run()
    before, earlier_starts = sim.placed("web"), len(sim.starts("web"))
    ready = []
    sim.invariants.append(lambda: ready.append(sum(row["ready"] for row in sim.ps())))
    sim.apply({"name": "web", "image": "v2"} | CHECKED)
    for _ in range(60):
        if leader_changes:
            sim.turn()
            sim.change_leader()
        sim.run(1)
    assert (min(ready), sim.placed("web")) == (3, before)
    assert len(sim.starts("web")) - earlier_starts == 4
    assert sim.services()["web"]["settled"]


@pytest.mark.parametrize(
    ("behaviour", "left_serving", "starts"),
    [({"pullable": False}, 3, 3), ({"healthy_after": inf}, 2, 5)],
)
def test_a_bad_update_stops_and_applying_the_old_version_fixes_it(
    sim, behaviour, left_serving, starts
):
    sim.behave("bad", **behaviour)
    good = {"name": "web", "instances": 3} | CHECKED
    sim.apply(good)
    sim.run()
    sim.apply(good | {"image": "bad"})
    sim.run(100)
    web = sim.services()["web"]
    assert (web["ready"], web["settled"]) == (left_serving, False)
    assert web["reason"].startswith("web/0: ")
    sim.apply(good)
    sim.run()
    assert sim.services()["web"]["settled"]
    assert len(sim.starts("web")) == starts


def test_an_update_that_exits_at_once_does_not_take_down_a_service_with_no_health_check(sim):
    sim.behave("bad", exits_after=0.5)
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    sim.apply({"name": "web", "image": "bad"})
    sim.run(30, tick=0.25)
    assert sim.services()["web"]["ready"] == 2


def test_health_follows_the_check_and_its_retries(simulate):
    sim = simulate("a")
    check = {"test": "true", "interval": 5, "retries": 2}
    sim.apply({"name": "web", "healthcheck": check, "restart_unhealthy": False})
    sim.run()
    sim.behave("web", healthy_after=inf)
    sim.run(5)
    assert sim.ps()[0]["health"] == "healthy"
    sim.run(6)
    assert (sim.ps()[0]["health"], len(sim.starts("web"))) == ("unhealthy", 1)
    sim.behave("web")
    sim.run(7)
    assert (sim.ps()[0]["health"], sim.ps()[0]["reason"]) == ("healthy", "")


@pytest.mark.parametrize("verb", ["stop", "remove"])
def test_an_instance_returns_to_its_data(sim, verb):
    sim.apply({"name": "db"} | DATA)
    sim.run()
    sim.operator.command(verb, ["db"])
    sim.run()
    sim.apply({"name": "filler", "host": "a", "memory": "6G"})
    sim.change_leader()
    sim.apply({"name": "db"} | DATA)
    sim.operator.command("start", ["db"])
    sim.run()
    assert sim.placed("db") == [(0, "a")]


def test_a_per_host_service_follows_the_hosts(simulate):
    sim = simulate("ab")
    sim.apply({"name": "log", "instances": "per-host"})
    sim.run()
    sim.add_host(host("c"))
    sim.run()
    assert sim.placed("log") == [(0, "a"), (1, "b"), (2, "c")]
    assert sim.services()["log"]["wanted"] == 3


def test_an_idle_cluster_writes_nothing(sim):
    sim.apply({"name": "web", "instances": 3} | CHECKED, {"name": "big", "memory": "9G"})
    sim.run()
    sim.snapshot()
    before = dict(sim.cache.versions)
    sim.run(400, tick=5)
    sim.snapshot()
    assert sim.cache.versions == before


def test_unused_revisions_are_deleted_and_can_be_applied_again(sim):
    images = [f"v{number}" for number in range(1, 13)]
    for image in images:
        sim.apply({"name": "web", "image": image})
        sim.run()
    sim.run(300, tick=10)
    sim.snapshot()
    # The current version and ten earlier ones are kept.
    assert [task.image for task in sim.cache.tasks.values()] == images[1:]
    sim.apply({"name": "web", "image": "v1"})
    sim.run()
    assert sim.services()["web"]["settled"]


def test_the_event_log_is_bounded(sim, monkeypatch):
    monkeypatch.setattr(event_log, "PAGES", 3)
    monkeypatch.setattr(event_log, "EVENTS_PER_PAGE", 4)
    sim.apply({"name": "web"})
    for count in range(2, 22):
        sim.operator.scale("web", count)
    assert [event.message for event in sim.events("operator")] == [f"to {n}" for n in range(13, 22)]
