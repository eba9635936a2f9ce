"""A scheduled action that runs late does not override the commands that came after its time."""

import pytest

from tests.support.operations import schedules_report

WEB = {"name": "web", "instances": 2}


@pytest.fixture
def shop(sim):
    sim.now += -sim.now % 3600
    sim.apply(WEB, {"name": "db"})
    sim.run()
    return sim


def add_schedule(sim, action, services=("web",), **keys):
    sim.operator.add_schedule("s", action, services, cron="10 * * * *", **keys)


def run_and_get_outcome(sim):
    sim.run(10)
    [row] = schedules_report(sim.snapshot(), sim.now)
    return row["outcome"]


@pytest.mark.parametrize(
    ("action", "verb", "running"),
    [("stop", "start", 2), ("stop", "restart", 2), ("start", "stop", 0), ("restart", "restart", 2)],
)
def test_a_later_manual_command_wins(shop, action, verb, running):
    add_schedule(shop, action)
    shop.now += 900
    shop.operator.command(verb, ["web"])
    assert (run_and_get_outcome(shop), shop.healthy("web")) == ("skipped", running)


@pytest.mark.parametrize("instances", [2, 3])
def test_a_later_scale_wins_even_if_it_changed_nothing(shop, instances):
    add_schedule(shop, "scale", instances=5)
    shop.now += 900
    shop.operator.scale("web", instances)
    assert (run_and_get_outcome(shop), shop.healthy("web")) == ("skipped", instances)


def test_a_later_count_in_a_file_wins(shop):
    add_schedule(shop, "scale", instances=5)
    shop.now += 900
    shop.apply(WEB | {"instances": 3})
    assert (run_and_get_outcome(shop), shop.healthy("web")) == ("skipped", 3)


def test_the_other_services_of_the_app_are_still_stopped(shop):
    add_schedule(shop, "stop", (), app="default")
    shop.now += 900
    shop.operator.command("start", ["web"])
    shop.operator.scale("db", 2)
    assert (run_and_get_outcome(shop), shop.healthy("web"), shop.healthy("db")) == ("fired", 2, 0)


@pytest.mark.parametrize(("before", "after"), [(300, 600), (900, 3600)])
def test_a_command_does_not_override_a_later_scheduled_action(shop, before, after):
    add_schedule(shop, "stop")
    shop.now += before
    shop.operator.command("start", ["web"])
    shop.now += after
    assert (run_and_get_outcome(shop), shop.healthy("web")) == ("fired", 0)
