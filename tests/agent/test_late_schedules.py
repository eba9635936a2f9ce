"""An occurrence that no leader carried out in time, and the commands that came after it."""

import pytest

from tests.support.operations import schedules_report

WEB = {"name": "web", "instances": 2}


@pytest.fixture
def shop(sim):
    sim.now += -sim.now % 3600
    sim.apply(WEB, {"name": "db"})
    sim.run()
    return sim


def add(sim, action, services=("web",), **keys):
    sim.operator.add_schedule("s", action, services, cron="10 * * * *", **keys)


def outcome(sim):
    sim.run(10)
    [row] = schedules_report(sim.snapshot(), sim.now)
    return row["outcome"]


@pytest.mark.parametrize(
    ("action", "verb", "running"),
    [("stop", "start", 2), ("stop", "restart", 2), ("start", "stop", 0), ("restart", "restart", 2)],
)
def test_a_later_manual_command_wins(shop, action, verb, running):
    add(shop, action)
    shop.now += 900
    shop.operator.command(verb, ["web"])
    assert (outcome(shop), shop.healthy("web")) == ("skipped", running)


@pytest.mark.parametrize("instances", [2, 3])
def test_a_later_scale_wins_even_if_it_changed_nothing(shop, instances):
    add(shop, "scale", instances=5)
    shop.now += 900
    shop.operator.scale("web", instances)
    assert (outcome(shop), shop.healthy("web")) == ("skipped", instances)


def test_a_later_count_in_a_file_wins(shop):
    add(shop, "scale", instances=5)
    shop.now += 900
    shop.apply(WEB | {"instances": 3})
    assert (outcome(shop), shop.healthy("web")) == ("skipped", 3)


def test_the_other_services_of_the_app_are_still_stopped(shop):
    add(shop, "stop", (), app="default")
    shop.now += 900
    shop.operator.command("start", ["web"])
    shop.operator.scale("db", 2)
    assert (outcome(shop), shop.healthy("web"), shop.healthy("db")) == ("fired", 2, 0)


@pytest.mark.parametrize(("before", "after"), [(300, 600), (900, 3600)])
def test_a_command_does_not_override_an_occurrence_that_comes_after_it(shop, before, after):
    add(shop, "stop")
    shop.now += before
    shop.operator.command("start", ["web"])
    shop.now += after
    assert (outcome(shop), shop.healthy("web")) == ("fired", 0)
