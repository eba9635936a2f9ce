"""Images' health checks, and restarts of unhealthy instances, on a virtual clock."""

import dataclasses
from itertools import pairwise
from math import inf
from pathlib import Path

import pytest
from msgspec.structs import replace

from serviced_sched.agent.worker.health import Attempt, after_probe
from serviced_sched.agent.worker.lifecycle import Progress
from serviced_sched.formats.load import load_definitions
from serviced_sched.model.errors import BadInput
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.task import HealthCheck
from serviced_sched.operations.listings.views import Views
from tests.support.builders import definitions

FAULTS = Path(__file__).parents[2] / "data/faults"
IMAGE_CHECK = HealthCheck(test=("check",), interval=1, retries=60)
WEB = {"name": "web", "healthcheck": {"test": "check", "interval": "1s", "retries": 2}}


def apply_file(sim, name):
    sim.operator.apply(load_definitions([FAULTS / f"{name}.yaml"])[0], False)


def hang(sim, *indexes, hangs=True):
    for runtime in sim.runtimes.values():
        for seen in runtime.observe():
            if seen.ref.slot in indexes:
                runtime.hang(seen.ref, hangs)


def column(sim, key, *names):
    return [row[key] for row in sim.ps(*names)]


@pytest.mark.parametrize(
    ("began", "ended", "health"),
    [
        (5.9, 5.9, "starting"),
        (6.1, 6.1, "unhealthy"),
        (4.5, 6.5, "starting"),
        (8.1, 10.1, "unhealthy"),
    ],
)
def test_a_slow_check_gives_a_new_instance_as_long_as_docker_would(began, ended, health):
    """Docker's two tries would run from 3 s to 5 s and from 8 s to 10 s, if each timed out."""
    check = HealthCheck(test=("check",), interval=3, timeout=2, retries=2)
    progress = Progress(AssignmentReport("running", "starting", started_at=100))
    attempt = Attempt(100, check, seconds=ended - began)
    assert after_probe(progress, attempt, "no", 100 + ended).report.health == health


def test_a_dependent_waits_for_the_images_own_check(sim):
    sim.behave("box:check", image_check=IMAGE_CHECK, healthy_after=20)
    apply_file(sim, "image-healthcheck-ignored")
    sim.run(19)
    assert (column(sim, "health", "db"), sim.starts("app")) == (["starting"], [])
    sim.run(4)
    assert column(sim, "health") == [None, "healthy"]
    assert [row["healthy"] for row in sim.services().values()] == [0, 1]


@pytest.mark.parametrize(
    ("check", "health"),
    [
        ({"disable": True}, None),
        ({"test": ["NONE"]}, None),
        ({"retries": 2}, "unhealthy"),
        ({"timeout": "1s"}, "starting"),
    ],
)
def test_a_definition_turns_the_images_check_off_or_adjusts_it(sim, check, health):
    sim.behave("web", image_check=IMAGE_CHECK, healthy_after=inf)
    sim.apply({"name": "web", "healthcheck": check})
    sim.run(10)
    assert column(sim, "health") == [health]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"image": "", "command": "true"}, "give exactly one of"), ({"one_shot": True}, "remove its")],
)
def test_timings_are_refused_where_no_images_check_can_run(keys, message):
    with pytest.raises(BadInput, match=message):
        definitions({"name": "web", "healthcheck": {"interval": "1s"}} | keys)


def test_start_interval_applies_until_the_first_check_passes(sim):
    sim.behave("web", healthy_after=2)
    sim.apply({"name": "web", "healthcheck": {"test": "check", "start_interval": "8s"}})
    sim.run(7)
    assert column(sim, "health") == ["starting"]
    sim.run(5)
    assert column(sim, "health") == ["healthy"]


def test_a_stored_service_is_checked_once_it_is_applied_again_and_keeps_serving(sim):
    sim.behave("web", image_check=IMAGE_CHECK)
    new = definitions({"name": "web"})
    released = replace(new.services[0], image_check=None, restart_unhealthy=False)
    sim.operator.apply(dataclasses.replace(new, services=(released,)), False)
    sim.run(5)
    assert column(sim, "health") == [None]
    ready = []
    sim.invariants.append(lambda: ready.extend(column(sim, "ready")))
    sim.operator.apply(new, False)
    sim.run(5)
    assert column(sim, "health") == ["healthy"]
    sim.apply({"name": "web", "healthcheck": {"disable": True}})
    sim.run(2)
    assert (column(sim, "health"), set(ready), len(sim.starts("web"))) == ([None], {True}, 1)


def test_an_instance_that_turns_unhealthy_gets_a_new_container_on_its_host(sim):
    apply_file(sim, "unhealthy-never-restarted")
    sim.run(8)
    [(_, host, container)] = sim.containers()
    hang(sim, 0)
    sim.run(12)
    [row] = sim.ps()
    assert (row["host"], row["health"], row["restarts"]) == (host, "healthy", 1)
    assert row["container"] != container
    [event] = [event for event in sim.events() if event.kind == "restarted"]
    assert event.message == "health check failed: exit code 1: hung"


@pytest.mark.parametrize("parallelism", [1, 2])
def test_a_tier_is_restarted_a_batch_at_a_time_across_hosts_and_leaders(sim, parallelism):
    sim.behave("web", healthy_after=1.5)
    sim.apply(WEB | {"instances": 6, "update_config": {"parallelism": parallelism}})
    sim.run(5)
    out = []
    sim.invariants.append(
        lambda: out.append(sum(h not in ("healthy", "unhealthy") for h in column(sim, "health")))
    )
    hang(sim, *range(6))
    sim.run(8)
    sim.change_leader()
    sim.run(40)
    assert max(out) == parallelism
    assert (column(sim, "restarts"), set(column(sim, "health"))) == ([1] * 6, {"healthy"})


@pytest.mark.parametrize("behaviour", [{}, {"exits_after": 0.5, "exit_code": 1}])
def test_an_instance_that_never_recovers_delays_the_others_only_until_the_deadline(sim, behaviour):
    sim.apply(WEB | {"instances": 3, "update_config": {"deadline": "60s"}})
    sim.run(5)
    sim.behave("web", healthy_after=inf)
    sim.run(4)
    sim.runtimes["a"].behaviours = {}
    sim.runtimes["a"].behave("web", healthy_after=inf, **behaviour)
    sim.run(50)
    assert [count > 0 for count in column(sim, "restarts")] == [True, False, False]
    assert column(sim, "host") == ["a", "b", "c"]
    sim.run(20)
    assert column(sim, "restarts")[1:] == [1, 0]


def test_restarts_back_off(sim):
    sim.apply(WEB)
    while len(sim.starts("web")) < 6:
        sim.run(1)
        if column(sim, "health") == ["healthy"]:
            hang(sim, 0)
    waits = [b - a for a, b in zip(sim.removals("web"), sim.starts("web")[1:], strict=False)]
    assert waits[-1] >= 16
    assert all(a < b for a, b in pairwise(waits))


@pytest.mark.parametrize(
    "keys", [{"restart_unhealthy": False}, {"restart_policy": {"condition": "none"}}]
)
def test_an_unhealthy_instance_can_be_left_running_and_is_counted_separately(sim, keys):
    sim.apply(WEB | {"instances": 2} | keys)
    sim.run(5)
    hang(sim, 0)
    sim.run(30)
    assert column(sim, "restarts") == [0, 0]
    assert Views(sim.snapshot()).counts()["instances"] == {"running": 1, "unhealthy": 1}
    assert Views(sim.snapshot()).counts()["services"] == {"unhealthy": 1}
    row = sim.services()["web"]
    assert (row["healthy"], row["unhealthy"]) == (1, 1)
    assert row["failure"].startswith("web/0: health check failed")


def test_an_instance_that_was_never_healthy_is_not_restarted(sim):
    sim.behave("web", healthy_after=40)
    sim.apply(WEB)
    sim.run(30)
    assert column(sim, "health") == ["unhealthy"]
    sim.run(15)
    assert (column(sim, "health"), column(sim, "restarts")) == (["healthy"], [0])
