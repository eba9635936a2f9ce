"""Schedules, with the real leader."""

from contextlib import suppress
from datetime import datetime

import pytest
from msgspec.structs import replace

from serviced_sched.model import limits
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput
from serviced_sched.model.job import Filter
from serviced_sched.operations import schedules, warnings
from serviced_sched.store.election import Term
from serviced_sched.store.interface import StoreUnavailable
from tests.support.builders import host
from tests.support.operations import schedules_report

DAY = 86400
EACH_MINUTE = "* * * * *"
WEB = {"name": "web", "instances": 2, "max_instances": 5}


@pytest.fixture
def shop(sim):
    sim.now += -sim.now % DAY  # Start at midnight.
    sim.apply(WEB)
    sim.run(1)
    return sim


def add_schedule(sim, name, action, services=("web",), by=None, **keys):
    operator = sim.operator.acting_for(by) if by else sim.operator
    return operator.add_schedule(name, action, services, **keys)


def rows(sim):
    return {row["id"]: row for row in schedules_report(sim.snapshot(), sim.now)}


def outcome(sim, name="default.s"):
    return "{outcome}: {message}".format(**rows(sim)[name])


def skip_time(sim, seconds):
    """Moves the clock forward with no leader running, and then runs for two seconds."""
    sim.now += seconds
    sim.run(2)


def web(sim):
    return sim.snapshot().services["default.web"]


def store(sim, *records, deletions=()):
    sim.operator.store(records, deletions)


def test_a_one_off_schedule_fires_at_its_time_and_is_deleted_after_a_week(shop):
    add_schedule(shop, "s", "scale", instances=4, at="+5s")
    shop.run(4)
    assert shop.healthy("web") == 2
    shop.run(1)
    assert (shop.healthy("web"), rows(shop)["default.s"]["next"]) == (4, None)
    event = shop.events("operator")[-1]
    assert (str(event), event.by) == ("scale default.web: to 4, by schedule default.s", "admin")
    shop.operator.scale("web", 1)
    skip_time(shop, 6 * DAY)
    assert (shop.healthy("web"), outcome(shop)) == (1, "fired: ")
    skip_time(shop, 2 * DAY)
    assert rows(shop) == {}


@pytest.mark.parametrize("lands", [True, False])
def test_each_occurrence_fires_once_though_replies_are_lost(shop, monkeypatch, lands):
    add_schedule(shop, "s", "restart", cron=EACH_MINUTE)
    commit, faults = Term.commit, []

    def lose_reply(term, batch):
        if not (faults and any(each.key.startswith("schedules/") for each in batch)):
            return commit(term, batch)
        if lands:
            commit(term, batch)
        raise faults.pop()

    monkeypatch.setattr(Term, "commit", lose_reply)
    for minute in (1, 2, 3):
        faults.append(StoreUnavailable("no reply"))
        with pytest.raises(StoreUnavailable):
            skip_time(shop, 60)
        if minute == 2:
            shop.change_leader()
        shop.run(5)
        assert (web(shop).restarts, shop.jobs()) == (minute, [("restart", "done")] * minute)


def test_a_command_that_commits_just_before_a_schedule_is_not_lost(shop, monkeypatch):
    add_schedule(shop, "s", "restart", at="+5s")
    commit, counts = Term.commit, [3]

    def scale_first(term, batch):
        with suppress(IndexError):
            shop.operator.scale("web", counts.pop())
        commit(term, batch)

    monkeypatch.setattr(Term, "commit", scale_first)
    skip_time(shop, 5)
    assert (web(shop).restarts, web(shop).instances) == (1, 3)


def test_a_clock_that_steps_back_repeats_nothing(shop):
    add_schedule(shop, "s", "restart", cron=EACH_MINUTE)
    skip_time(shop, 60)
    shop.run(10)
    shop.now -= 30
    shop.change_leader()
    shop.run(60, tick=5)
    assert web(shop).restarts == 1


@pytest.mark.parametrize("eve", ["2027-03-28T00:00Z", "2027-10-31T00:00Z"])
def test_a_time_that_is_skipped_or_repeated_fires_once(shop, eve):
    shop.now = datetime.fromisoformat(eve).timestamp()
    add_schedule(shop, "s", "restart", cron="30 2 * * *", timezone="Europe/Berlin")
    for _ in range(9):
        shop.change_leader()
        skip_time(shop, 1200)
    assert web(shop).restarts == 1


@pytest.mark.parametrize(("hours", "healthy"), [(12, 2), (23, 0)])
def test_after_missed_occurrences_the_latest_one_decides_the_state(shop, hours, healthy):
    add_schedule(shop, "evening", "stop", cron="0 22 * * *")
    add_schedule(shop, "morning", "start", cron="0 6 * * *")
    before = shop.containers("web")
    shop.change_leader()
    skip_time(shop, 3 * DAY + hours * 3600)
    assert shop.containers("web") == before[:healthy]
    assert len([e for e in shop.events("operator") if e.kind in ("start", "stop")]) <= 2


def test_a_restart_that_is_hours_late_is_dropped(shop):
    add_schedule(shop, "s", "restart", cron="0 3 * * *")
    skip_time(shop, 9 * 3600)
    assert (outcome(shop), shop.jobs()) == ("missed: it would have been 6h late", [])


def test_the_reasons_for_skipping_are_in_a_fixed_order(shop):
    names = ["web", *"fedcba"]
    shop.apply(WEB, *({"name": name} for name in names[1:]))
    shop.run(1)
    shop.operator.add_filter(Filter("", "pause"))
    add_schedule(shop, "s", "restart", names, cron=EACH_MINUTE)
    for _ in range(2):
        skip_time(shop, 60)
    reasons = ", ".join(f"restart {number} is still open" for number in (1, 2, 3))
    assert outcome(shop) == f"skipped: {reasons} and 4 more"


def test_jobs_obey_filters_and_do_not_pile_up(simulate):
    sim = simulate("a")
    sim.apply(WEB | {"instances": 4})
    sim.run(1)
    sim.add_host(host("b"))
    sim.operator.add_filter(Filter("", "pause"))
    add_schedule(sim, "s", "restart", cron=EACH_MINUTE)
    add_schedule(sim, "even", "rebalance", (), cron=EACH_MINUTE)
    for _ in range(3):
        skip_time(sim, 60)
    assert sim.jobs() == [("restart", "queued"), ("rebalance", "queued")]
    assert outcome(sim) == "skipped: restart 1 is still open"
    assert outcome(sim, "even") == "skipped: rebalance 2 is still open"
    sim.operator.remove_filter("1")
    sim.run(8)
    assert sim.jobs() == [("restart", "done"), ("rebalance", "done")]
    assert sorted(name for _, name in sim.placed("web")) == ["a", "a", "b", "b"]


def test_a_failure_changes_nothing_and_the_next_occurrence_is_tried(shop):
    add_schedule(shop, "s", "restart", cron=EACH_MINUTE)
    shop.operator.add_filter(Filter("", "reject"))
    skip_time(shop, 60)
    assert outcome(shop).startswith("failed: filter 1 rejects the restart")
    assert web(shop).restarts == 0
    shop.operator.remove_filter("1")
    skip_time(shop, 60)
    assert outcome(shop) == "fired: as job 1"
    shop.operator.command("remove", ["web"])
    skip_time(shop, 60)
    assert outcome(shop) == "failed: no service named 'web'"


def test_a_change_that_takes_several_commits_is_fired(shop, monkeypatch):
    shop.apply(*({"name": f"s{n}", "instances": 0} for n in range(40)))
    add_schedule(shop, "s", "stop", (), app="default", at="+5s")
    monkeypatch.setattr("serviced_sched.store.staging.ROOM", 10_000)
    skip_time(shop, 5)
    assert {service.state for service in shop.snapshot().services.values()} == {"stopped"}


def test_a_change_that_is_too_large_to_store_fails_alone(shop, monkeypatch):
    shop.apply({"name": "bulky", "instances": 0, "tags": [f"tag{n}" for n in range(100)]})
    add_schedule(shop, "s", "stop", (), app="default", at="+5s")
    monkeypatch.setattr("serviced_sched.store.transactions.MAX_RECORD_BYTES", 600)
    skip_time(shop, 5)
    assert "bytes to store" in outcome(shop)
    assert shop.healthy("web") == 2


@pytest.mark.parametrize(("verb", "why"), [("stop", "stopped"), ("hold", "held")])
def test_a_restart_skips_a_stopped_or_held_service(shop, verb, why):
    add_schedule(shop, "s", "restart", at="+5s")
    shop.operator.command(verb, ["web"])
    skip_time(shop, 5)
    assert (outcome(shop), web(shop).restarts) == (f"skipped: web is {why}", 0)


def test_a_restart_does_not_resume_a_cancelled_rollout(shop):
    add_schedule(shop, "s", "restart", at="+5s")
    shop.operator.cancel(shop.apply(WEB | {"image": "v2"})["jobs"][0])
    shop.run(8)
    assert outcome(shop) == "skipped: default.web is not fully updated"
    assert shop.images("web") == ["web", "web"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (None, "was revoked"),
        ({"expires": 1.0}, "has expired"),
        ({"role": "viewer"}, "may no longer do this"),
        ({"apps": ("other",)}, "may no longer do this"),
    ],
)
def test_a_schedule_has_only_the_rights_of_its_token_until_it_is_added_again(shop, change, fault):
    token = Token("0", "ci", "operator", ("default",))
    store(shop, token)
    add_schedule(shop, "s", "restart", by=token, cron=EACH_MINUTE)
    skip_time(shop, 60)
    assert (shop.snapshot().jobs["1"].by, shop.events("operator")[-1].by) == ("ci", "ci")
    store(shop, replace(token, **change)) if change else store(shop, deletions=["tokens/ci"])
    skip_time(shop, 60)
    assert outcome(shop).startswith(f"failed: its token ci {fault}")
    add_schedule(shop, "s", "restart", cron=EACH_MINUTE)
    skip_time(shop, 60)
    assert web(shop).restarts == 2


def test_an_idle_leader_does_not_look_at_schedules(shop, monkeypatch):
    add_schedule(shop, "s", "stop", cron="0 22 * * *")
    shop.run(1)
    monkeypatch.delattr("serviced_sched.agent.leader.schedules.next_occurrence")
    monkeypatch.delattr("serviced_sched.agent.leader.schedules.schedule_runs")
    shop.operator.scale("web", 3)
    shop.run(3)
    assert shop.healthy("web") == 3


def test_each_app_has_its_own_names_and_its_own_limit(shop, monkeypatch):
    monkeypatch.setattr(schedules, "MAX_PER_APP", 1)
    shop.apply(WEB, app="blog")
    for app in ("default", "blog"):
        add_schedule(shop, "s", "stop", app=app, at="+1h")
    assert list(rows(shop)) == ["blog.s", "default.s"]
    with pytest.raises(BadInput, match="remove it, or choose another name"):
        add_schedule(shop, "s", "start", app="blog", at="+1h")
    with pytest.raises(BadInput, match="app blog has 1 schedules already"):
        add_schedule(shop, "t", "start", app="blog", at="+1h")
    with pytest.raises(BadInput, match="for one app"):
        add_schedule(shop, "t", "start", ["blog.web", "default.web"], at="+1h")


def test_bad_input_names_the_fix_and_stores_nothing(shop):
    for action, keys, fix in [
        ("stop", {"cron": "61 * * * *"}, "bad minute; give minute, hour"),
        ("stop", {"cron": "* * * * * *"}, "five fields"),
        ("stop", {"cron": "0 0 31 2 *"}, "bad day-of-month"),
        ("stop", {"cron": "0 0 */20 * 1#2"}, "never comes"),
        ("stop", {"at": "+1h", "timezone": "Berlin"}, "did you mean Europe/Berlin"),
        ("stop", {"at": "1970-01-02"}, "has passed"),
        ("stop", {"at": "tomorrow"}, "write it like"),
        ("stop", {}, "either --at or --cron"),
        ("stop", {"at": "+1h", "services": ["wev"]}, "did you mean web"),
        ("scale", {"at": "+1h"}, "--instances is needed"),
        ("scale", {"at": "+1h", "instances": 6}, "max_instances is 5"),
        ("rebalance", {"at": "+1h"}, "name no service"),
    ]:
        with pytest.raises(BadInput, match=fix):
            add_schedule(shop, "s", action, **keys)
    assert rows(shop) == {}


def test_a_scheduled_start_does_not_resume_enlarged_instances_past_the_quota(shop):
    shop.operator.set_grant("default", {"memory": "2G"})
    add_schedule(shop, "s", "start", at="+1s")
    shop.operator.command("stop", ["web"])
    shop.apply(WEB | {"memory": "2G"})
    shop.now += 2
    shop.run(1)
    assert "grow to 4G" in outcome(shop)


def test_a_scheduled_scale_checks_the_total_of_all_its_services_together(shop, monkeypatch):
    shop.apply(WEB, {"name": "api", "instances": 6})
    add_schedule(shop, "s", "scale", ("web", "api"), instances=4, at="+1s")
    monkeypatch.setattr(limits, "INSTANCES", limits.INSTANCES._replace(most=8))
    skip_time(shop, 1)
    assert outcome(shop) == "fired: "
    assert [each.instances for each in shop.snapshot().services.values()] == [4, 4]


def test_a_scheduled_scale_does_not_count_the_cluster_for_warnings(shop, monkeypatch):
    shop.operator.set_grant("default", {"memory": "2G"})
    add_schedule(shop, "s", "scale", instances=4, at="+1s")
    monkeypatch.setattr(warnings, "Ledger", lambda _: pytest.fail("it built a ledger"))
    skip_time(shop, 1)
    assert web(shop).instances == 4
