"""Autoscaling with the real leader and workers, on a virtual clock."""

import math
import random

import pytest
from msgspec.structs import replace

from serviced_sched.api.metrics import cluster_metrics
from serviced_sched.model.errors import BadInput, Forbidden
from serviced_sched.model.run import Run
from serviced_sched.model.samples import HostSamples, Sample
from serviced_sched.operations.app_rollback import AppRollbackRequest, rollback_app
from serviced_sched.planning.runs.derive import Overrides, one_off_run
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Put
from tests.support.builders import G, definitions, host
from tests.support.operations import explanation, plan_report
from tests.support.traffic import Traffic, reversals, steps_in

POLICY = {"cpu": "50%", "down_after": "60s"}
WEB = {"name": "web", "cpu": 1, "min_instances": 2, "max_instances": 20, "autoscale": POLICY}
WEB |= {"update_config": {"monitor": 0, "parallelism": 0}}
QUERY = {"query": "sum(queue_length)", "per_instance": 10}


def start(sim, cores=0.9, seed=0, **keys):
    traffic = Traffic(sim, seed)
    traffic.cores = cores
    sim.apply(WEB | keys)
    sim.run(24, tick=2)
    return traffic


def run(sim, seconds):
    sim.run(seconds, tick=4)
    return count(sim)


def count(sim):
    return sim.snapshot().services["default.web"].instances


def messages(sim):
    return [event.message for event in sim.events() if event.kind == "autoscale"]


def obstacles(sim):
    return [message for message in messages(sim) if not steps_in([message])]


def status(sim):
    return sim.services()["web"]["autoscale"]


def test_it_scales_up_within_30_seconds_and_down_in_slow_steps(sim):
    traffic = start(sim)
    assert (count(sim), status(sim)["state"], messages(sim)) == (2, "steady", [])
    traffic.cores, rose = 2.9, sim.now
    sim.run(30)
    assert len(sim.containers("web")) == 6
    assert all(event.time - rose <= 25 for event in sim.events() if event.kind == "autoscale")
    assert messages(sim)[-1].endswith("to 6: cpu averages 145%, and the target is 50% of 1000m")
    assert status(sim)["last_change"] == messages(sim)[-1]
    assert explanation(sim.snapshot(), "web", 0)["autoscale"] == status(sim)

    run(sim, 20)
    traffic.cores = 0.1
    assert (run(sim, 56), status(sim)["state"]) == (6, "surplus")
    assert (run(sim, 24), run(sim, 28), run(sim, 120)) == (3, 3, 2)
    assert "the load has been low for 60s; cpu averages 3%" in messages(sim)[-1]
    assert (len(sim.containers("web")), status(sim)["state"]) == (2, "steady")


def test_scaling_adds_no_version_no_apply_and_no_entry_to_the_log_of_commands(sim):
    traffic = start(sim)
    before, commands = sim.snapshot(), sim.events("operator")
    traffic.cores = 1.9
    assert run(sim, 32) == 4
    after = sim.snapshot()
    assert (after.applies, after.history, after.jobs) == (before.applies, before.history, {})
    assert (after.services["default.web"].version, sim.events("operator")) == (1, commands)


def test_a_wavering_load_writes_nothing(sim):
    start(sim).noise = 0.05
    with sim.cache.current() as cache:
        before = dict(cache.versions)
    run(sim, 120)
    with sim.cache.current() as cache:
        written = {key for key, version in cache.versions.items() if before.get(key) != version}
    assert not {key for key in written if key.startswith(("autoscaling/", "services/", "events/"))}


@pytest.mark.parametrize(
    ("keys", "cores", "wanted", "target"),
    [
        ({"limits": {"cpu": 4}}, 1.9, 4, "cpu 50% of 1000m"),
        ({"cpu": 0, "limits": {"cpu": 2}}, 2.9, 3, "cpu 50% of 2000m"),
        ({"cpu": 0}, 1.9, 4, "cpu 50% of 1000m"),
        ({"autoscale": {"cpu": "250m"}}, 1.2, 5, "cpu 250m"),
        ({"memory": "1G", "autoscale": {"memory": "50%"}}, 9, 4, "memory 50% of 1G"),
        ({"autoscale": {"memory": "512M", "cpu": 1}}, 4.5, 5, "cpu 1000m, memory 512M"),
        ({"autoscale": {"memory": "512M", "cpu": 1}}, 2.5, 4, "cpu 1000m, memory 512M"),
    ],
)
def test_the_target_that_needs_most_instances_decides(sim, keys, cores, wanted, target):
    start(sim, cores, **keys).memory = 2 * G - 1000
    assert (run(sim, 48), status(sim)["target"]) == (wanted, target)


@pytest.mark.parametrize("healthy_after", [0, 40])
def test_instances_that_are_busy_starting_cause_no_overshoot(sim, healthy_after):
    sim.behave("web", healthy_after=healthy_after)
    traffic = start(sim, healthcheck={"test": "true", "interval": 1, "start_period": 100})
    sim.run(40, tick=2)
    traffic.cores, traffic.startup = 2.45, (3.0, 60)
    sim.run(100, tick=2)
    assert (count(sim), reversals(steps_in(messages(sim)))) == (5, 0)


def spoil_each(sample):
    return lambda samples: replace(samples, samples=dict.fromkeys(samples.samples, sample))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda _: HostSamples(problem="agent a does not answer"), "agent a does not answer"),
        (lambda samples: replace(samples, time=samples.time - 60), "out of date"),
        (spoil_each(Sample(None, 1)), "has no sample"),
    ],
)
def test_bad_data_from_one_host_changes_nothing_and_is_reported_once(sim, spoil, reason):
    traffic = start(sim, 1.9, instances=4)
    traffic.alter = lambda name, samples: spoil(samples) if name == "a" else samples
    for traffic.cores in (9.0, 0.0):
        assert run(sim, 72) == 4
    [message] = messages(sim)
    assert message.startswith("no-data: ")
    assert reason in message
    assert status(sim)["state"] == "no-data"
    traffic.alter = lambda name, samples: samples
    assert (run(sim, 56), run(sim, 12)) == (4, 2)  # The time without data does not count as low.


def test_a_new_leader_waits_in_full_to_scale_down_and_repeats_no_event(sim):
    traffic = start(sim, 9, instances=4, max_instances=4)
    run(sim, 40)
    sim.change_leader()
    run(sim, 60)
    assert messages(sim) == ["at-max: the load needs more than max_instances, which is 4"]
    traffic.cores = 0
    run(sim, 48)
    sim.change_leader()
    assert (run(sim, 60), run(sim, 28)) == (4, 2)


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_clock_does_not_shorten_the_wait(sim, jump):
    start(sim, 0, instances=4)
    sim.now, sim.jumped = sim.now + jump, jump
    sim.invariants.clear()
    Traffic(sim)
    assert (run(sim, 56), run(sim, 40)) == (4, 2)


def test_it_stops_at_the_quota_and_goes_on_when_that_is_raised(sim):
    sim.operator.set_grant("default", {"instances": 5})
    sim.apply({"name": "db"})
    start(sim, 2.9)
    assert run(sim, 100) == 4
    assert obstacles(sim) == [
        "quota: more instances would exceed app default's quota of 5 instances"
    ]
    sim.operator.set_grant("default", {"instances": 50})
    assert run(sim, 8) == 6


@pytest.fixture
def small(simulate):
    """It has room for six instances of 1G."""
    return simulate([host(name, memory=2 * G) for name in "abc"])


def test_it_stops_where_required_redundancy_does_and_goes_on_with_another_host(small):
    small.add_host(host("d", memory=2 * G))
    small.operator.cordon("d")
    small.apply(pools=[{"name": "default", "redundancy": "host"}])
    start(small, 2.9, memory="1G")
    assert (run(small, 100), len(small.containers("web"))) == (4, 4)
    [message] = obstacles(small)
    assert message.startswith("no-room: no more instances fit: ")
    assert "requires redundancy" in message
    assert small.services()["web"]["settled"]  # so `--wait` ends
    [gauge] = (m for m in cluster_metrics(small.snapshot(), 0) if "autoscaled" in m.name)
    assert {each.labels["state"]: each.value for each in gauge.samples if each.value} == {
        "no-room": 1
    }
    small.operator.uncordon("d")
    assert run(small, 16) == 6


@pytest.mark.parametrize("keys", [{"min_available": "75%"}, {"gang": True}])
def test_a_load_beyond_the_clusters_room_fills_it_and_blocks_no_update(small, keys):
    keys = keys | {"memory": "1G", "instances": 4}
    start(small, 9, **keys)
    assert (run(small, 48), len(small.containers("web"))) == (6, 6)
    small.apply(WEB | keys | {"image": "web:2"})
    assert (run(small, 24), small.images("web")) == (6, ["web:2"] * 6)


def test_two_services_do_not_count_the_same_room(small):
    small.samples_of = lambda _: HostSamples(dict.fromkeys(range(50), Sample(4.0, 1)), small.now)
    small.apply(WEB | {"memory": "1G"}, WEB | {"name": "api", "memory": "1G"})
    run(small, 60)
    rows = small.services().values()
    assert (sum(row["wanted"] for row in rows), sum(row["ready"] for row in rows)) == (6, 6)


def test_it_preempts_as_far_as_the_pool_allows_and_leaves_nothing_pending(small):
    small.apply(
        {"name": "spare", "instances": 2, "memory": "1G", "priority": -1},
        {"name": "db", "memory": "1G"},
        pools=[{"name": "default", "preempt": True}],
    )
    start(small, 9, memory="1G")
    assert (run(small, 80), len(small.containers("web"))) == (5, 5)
    assert (len(small.containers("db")), status(small)["state"]) == (1, "no-room")


def test_instances_that_a_manual_scale_leaves_waiting_are_shown_and_go(small):
    traffic = start(small, 3.9, memory="1G")
    small.operator.scale("web", 8)
    assert run(small, 40) == 8
    assert obstacles(small)[-1].startswith("pending: only 6 of 8 instances are placed: ")
    traffic.cores = 0
    assert run(small, 152) == 4


def test_a_change_its_event_and_its_status_are_one_commit(sim, monkeypatch):
    traffic, commit, commits = start(sim), Term.commit, []

    def record(term, operations):
        commits.append({each.key.partition("/")[0] for each in operations})
        commit(term, operations)

    monkeypatch.setattr(Term, "commit", record)
    traffic.cores = 1.9
    assert run(sim, 24) == 4
    changes = [folders for folders in commits if "services" in folders]
    assert changes == [{"meta", "services", "autoscaling", "events"}] * len(messages(sim))


def test_a_change_that_an_operator_overtakes_leaves_no_event(sim, monkeypatch):
    traffic, commit = start(sim), Term.commit

    def overtake(term, operations):
        if any(each.key.startswith("services/") for each in operations):
            monkeypatch.undo()
            sim.operator.scale("web", 3)
        commit(term, operations)

    monkeypatch.setattr(Term, "commit", overtake)
    traffic.cores = 1.9
    assert (run(sim, 72), steps_in(messages(sim))) == (4, [(3, 4)])
    assert [event.kind for event in sim.events()].count("leader") == 1


@pytest.mark.parametrize(
    ("halt", "resume", "state"),
    [("hold", "release", "held"), ("stop", "start", "inactive"), ("pause", "start", "inactive")],
)
def test_a_held_stopped_or_paused_service_is_left_alone(sim, halt, resume, state):
    traffic = start(sim, 1.9, instances=4)
    sim.operator.command(halt, ["web"])
    assert status(sim)["state"] == state
    for traffic.cores in (9.0, 0.0):
        assert run(sim, 72) == 4
    assert messages(sim) == (["held: it is held"] if halt == "hold" else [])
    sim.operator.command(resume, ["web"])
    assert (run(sim, 60), run(sim, 40)) == (4, 2)


def test_nothing_changes_while_the_brake_is_on(simulate):
    sim = simulate("abcd")
    traffic = start(sim, hosts=["a", "b"])
    sim.cut("c", "d")
    traffic.cores = 1.9
    assert (run(sim, 100), messages(sim)) == (2, ["brake: the brake of pool default is on"])
    sim.heal("c", "d")
    assert run(sim, 32) == 4


def test_a_lost_host_pauses_scaling_only_until_its_instances_are_replaced(sim):
    traffic = start(sim, 1.4, instances=3)
    sim.kill_agent("a")
    traffic.cores = 2.4
    assert run(sim, 24) == 3
    assert run(sim, 200) > 3


def test_a_step_down_leaves_enough_working_instances_beside_a_broken_one(sim):
    start(sim, 0.8, instances=4, healthcheck={"test": "true"}, restart_unhealthy=False)
    runtime = sim.runtimes[sim.placed("web")[0][1]]
    runtime.hang(next(seen.ref for seen in runtime.observe() if seen.ref.slot == 0))
    sim.operator.scale("web", 6)
    assert (run(sim, 300), reversals(steps_in(messages(sim)))) == (3, 0)


@pytest.mark.parametrize("written", [{}, {"instances": 3}])
def test_applying_updating_and_rolling_back_keep_the_count(sim, written):
    traffic = start(sim, **written)
    update = definitions(WEB | written | {"image": "web:2"})
    expected = plan_report(sim.snapshot(), update, False, sim.now)["expect"]
    traffic.cores = 2.9
    assert run(sim, 40) == 6
    assert sim.apply(WEB | written)["changes"][0]["change"] == "unchanged"
    sim.operator.apply(update, expect=expected)  # A plan from before the scaling still holds.
    assert (count(sim), run(sim, 20), sim.images("web")) == (6, 6, ["web:2"] * 6)
    sim.operator.rollback("web")
    assert (count(sim), run(sim, 20), sim.images("web")) == (6, 6, ["web"] * 6)
    sim.apply(WEB | written | {"min_instances": 7, "instances": 7})
    assert count(sim) == 7
    sim.operator.run(rollback_app, AppRollbackRequest("default"))
    assert count(sim) == 7
    sim.apply(WEB | written | {"max_instances": 5})
    assert count(sim) == 5


def test_an_automatic_rollback_brings_the_count_back_within_its_bounds(sim):
    start(sim, max_instances=3)
    sim.behave("web:2", startable=False)
    update = {"failure_action": "rollback", "deadline": 10}
    sim.apply(WEB | {"image": "web:2", "min_instances": 5, "update_config": update})
    assert (count(sim), run(sim, 60)) == (5, 3)
    assert "from 5 to 3: its bounds have changed" in messages(sim)


def test_a_manual_scale_is_where_autoscaling_continues_from(sim):
    traffic = start(sim, 0.6)
    run(sim, 60)
    [warning] = sim.operator.scale("web", 6)["warnings"]
    assert "autoscaled, so its count continues from 6" in warning
    assert run(sim, 56) == 6
    assert run(sim, 32) < 6
    with pytest.raises(BadInput, match="max_instances is 20"):
        sim.operator.scale("web", 21)
    assert sim.operator.scale("web", 0)["warnings"] == []
    traffic.cores = 1.9
    sim.apply(WEB)
    assert (run(sim, 60), status(sim)["state"]) == (0, "inactive")
    sim.operator.scale("web", 2)
    assert run(sim, 48) == 4


def test_it_keeps_min_available(sim):
    start(sim, 0, instances=4, min_available=3)
    assert run(sim, 160) == 3


@pytest.mark.parametrize("ending", ["remove", "redefine"])
def test_the_status_goes_with_the_policy(sim, ending):
    start(sim)
    assert status(sim)["state"] == "steady"
    key = "autoscaling/default.web"
    sim.store.commit([Put(key, b"unreadable", sim.cache.versions[key])])
    assert all(each.supervision.sampled_often for each in sim.snapshot().assignments())
    if ending == "remove":
        sim.operator.command("remove", ["web"])
    else:
        sim.apply(WEB | {"autoscale": None, "instances": 3})
    sim.run(5)
    assert not any(each.supervision.sampled_often for each in sim.snapshot().assignments())
    with sim.cache.current() as cache:
        assert key not in cache.versions


def test_a_one_off_run_of_an_autoscaled_service_is_not_autoscaled(sim):
    sim.apply(WEB)
    web = sim.snapshot().services["default.web"]
    assert one_off_run(web, Run(1, "one-off", sim.now), Overrides()).autoscale is None


def test_a_query_needs_the_clusters_prometheus(sim):
    [warning] = sim.apply(WEB | {"autoscale": QUERY})["warnings"]
    assert "config set prometheus-url" in warning
    assert run(sim, 48) == 2
    assert "config set prometheus-url" in status(sim)["reason"]


def test_a_token_that_is_limited_to_apps_cannot_write_a_query(sim):
    sim.operator.create_token("ci", "operator", ("default",))
    sim.snapshot()
    limited = sim.operator.acting_for(sim.cache.tokens["ci"])
    limited.apply(definitions(WEB))
    with pytest.raises(Forbidden, match="can read any app's metrics"):
        limited.apply(definitions(WEB | {"autoscale": QUERY}))
    sim.apply(WEB | {"autoscale": QUERY})
    limited.apply(definitions(WEB | {"autoscale": QUERY | {"per_instance": 5}, "image": "web:2"}))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 20))]
)
def test_a_noisy_load_that_rises_and_falls_turns_the_count_once(sim, seed):
    """Instances saturate, burn CPU as they start, and lose samples, and the leader changes."""
    chance = random.Random(seed)
    sim.behave("web", healthy_after=chance.choice([0, 5, 20]))
    check = {"test": "true", "interval": 2, "start_period": 100}
    traffic = start(sim, 0.5, seed, healthcheck=check, limits={"cpu": 1})
    traffic.limit, traffic.noise, traffic.startup = 1.0, 0.08, (1.0, 25)
    traffic.alter = lambda name, samples: HostSamples() if chance.random() < 0.02 else samples
    peak = chance.uniform(1.5, 5)
    for traffic.cores, seconds in ((peak, 130), (peak, 130), (0.5, 150), (0.5, 150)):
        if chance.random() < 0.3:
            sim.change_leader()
        sim.run(seconds, tick=2.5)
    steps = steps_in(messages(sim))
    assert reversals(steps) == 1, steps
    assert peak / 0.5 * 0.92 <= max(new for _, new in steps) <= math.ceil(peak / 0.5 * 1.08), steps
    assert count(sim) == 2
