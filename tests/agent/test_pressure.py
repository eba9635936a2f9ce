"""A host that is short of memory or disk gets no new work, and is relieved by the fewest moves.

A host of 8G is short with less than 0.8G free, recovers with 1.2G, and must keep 1.6G after a move.
"""

import json

import pytest

from serviced_sched.api.metrics import cluster_metrics
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.job import Filter
from serviced_sched.model.samples import HostSamples
from serviced_sched.operations.listings.views import Views
from serviced_sched.runtime.interface import RuntimeFailure
from tests.support.builders import G, host, reasons
from tests.support.operations import explanation
from tests.support.pressure import MeasuredSimulation

DATA = {"volumes": [{"source": "d", "target": "/d"}]}
FULL_DISK = "short of disk (1M of 100G was free at /fake)"


@pytest.fixture
def measured(simulate):
    return lambda hosts="ab": simulate(hosts, MeasuredSimulation)


def fill_disk(sim, *names):
    for name in names:
        sim.runtimes[name].free_disk = 1 << 20
    sim.run(4)


def start_on(sim, name, *services):
    """Starts services on one host, with no pin. They reserve 100M."""
    others = [other for other in sim.hosts if other != name]
    for other in others:
        sim.operator.cordon(other)
    sim.apply(*({"memory": "100M"} | each for each in services))
    sim.run(2)
    for other in others:
        sim.operator.uncordon(other)


def use(sim, **gigabytes):
    for name, amount in gigabytes.items():
        sim.behave(name, memory=int(amount * G))


def relieving(sim, *services, on="a", **gigabytes):
    """Starts the services and one more for each size, which they then use."""
    named = {each["name"] for each in services}
    start_on(sim, on, *services, *({"name": name} for name in gigabytes if name not in named))
    sim.operator.configure({"auto-rebalance": "yes", "rebalance-gain": "100"})
    use(sim, **gigabytes)
    return sim


def home(sim, name):
    [(_, found)] = sim.placed(name)
    return found


def messages(sim, kind):
    return [event.message for event in sim.events() if event.kind == kind]


def reliefs(sim):
    jobs = sim.snapshot().jobs.values()
    return [[move.service for move in job.moves] for job in jobs if job.kind == "relieve"]


def test_a_short_host_gets_no_new_work_until_it_recovers(measured):
    sim = measured()
    fill_disk(sim, "a")
    sim.apply({"name": "web", "instances": 3, "memory": "4G"})
    sim.run()
    assert sim.placed("web") == [(0, "b"), (1, "b")]
    assert f"a is {FULL_DISK}" in str(explanation(sim.snapshot(), "web", 2))
    sim.runtimes["a"].free_disk = 50 * G
    sim.run(33)
    assert sim.placed("web")[2] == (2, "a")
    assert messages(sim, "pressure") == [f"it is {FULL_DISK}"]
    assert messages(sim, "recovered") == ["it has enough disk again"]


def test_a_shortage_is_shown_and_survives_a_snapshot_file(measured, tmp_path):
    sim = measured("a")
    fill_disk(sim, "a")
    sim.apply({"name": "web"})
    sim.run()
    snapshot, expected = sim.snapshot(), {"disk": "1M of 100G was free at /fake"}
    assert f"a is {FULL_DISK}" in reasons(snapshot, "web")[0]
    assert [row["pressure"] for row in Views(snapshot).hosts()] == [expected]
    assert Views(snapshot).counts()["short_hosts"] == {"a": ["disk"]}
    [gauge] = (m for m in cluster_metrics(snapshot, sim.now) if m.name.endswith("_short_hosts"))
    assert {s.labels["resource"]: s.value for s in gauge.samples} == {"memory": 0, "disk": 1}
    (file := tmp_path / "snapshot.json").write_text(json.dumps(snapshot_document(snapshot, 0)))
    assert load_snapshot(file)[0].hosts["a"].pressure == expected


def test_a_host_is_short_from_its_first_record_and_through_a_restart_of_its_agent(measured):
    sim = measured("a")
    sim.runtimes["a"].other_memory = int(7.5 * G)
    sim.start_agent("a")
    assert sim.short_hosts() == {"a": ["memory"]}
    sim.runtimes["a"].other_memory = 7 * G  # too much to recover, and too little to be short
    sim.start_agent("a")
    assert sim.short_hosts() == {"a": ["memory"]}


def test_a_lasting_shortage_writes_nothing_more(measured):
    sim = measured()
    fill_disk(sim, "a")
    before = sim.store.read(["hosts/a", "status/a"])
    for free in range(1, 30):
        sim.runtimes["a"].free_disk = free << 20
        sim.run(5, tick=5)
    assert sim.store.read(["hosts/a", "status/a"]) == before


@pytest.mark.parametrize("keys", [{}, DATA, {"host": "a"}, DATA | {"disposable_data": True}])
def test_an_instance_that_lives_there_is_restarted_and_updated(measured, keys):
    sim = measured("a")
    sim.apply({"name": "web"} | keys)
    sim.run()
    fill_disk(sim, "a")
    sim.runtimes["a"].crash(sim.runtimes["a"].observe()[0].ref)
    sim.run(5)
    assert sim.images("web") == ["web"]
    sim.apply({"name": "web", "image": "web:2"} | keys)
    sim.run(5)
    assert sim.images("web") == ["web:2"]
    sim.operator.command("restart", ["web"])
    sim.run(5)
    assert sim.jobs() == [("rollout", "done"), ("restart", "done")]


def test_a_stopped_instance_returns_to_its_data(measured):
    sim = measured()
    start_on(sim, "a", {"name": "db"} | DATA)
    sim.operator.command("stop", ["db"])
    fill_disk(sim, "a")
    sim.operator.command("start", ["db"])
    sim.run()
    assert home(sim, "db") == "a"


def test_work_for_each_host_and_one_off_commands_still_run_there(measured):
    sim = measured()
    start_on(sim, "a", {"name": "db"} | DATA)
    fill_disk(sim, "a")
    clean = {"name": "clean", "instances": "per-host", "batch": {}}
    sim.apply({"name": "monitor", "instances": "per-host"}, clean)
    sim.operator.start_one_off("db")
    sim.run()
    on_a = {seen.ref.service for seen in sim.runtimes["a"].observe()}
    assert on_a == {f"default.{name}" for name in ("db", "db.run-1", "monitor", "clean.run-1")}


def test_a_short_zone_does_not_hold_back_a_hard_spread(measured):
    sim = measured([host(name, labels={"zone": name}) for name in "ab"])
    fill_disk(sim, "a")
    sim.apply({"name": "web", "instances": 3, "spread": [{"label": "zone", "max_skew": 1}]})
    sim.run()
    assert sim.placed("web") == [(0, "b"), (1, "b"), (2, "b")]


def test_a_standby_leaves_a_host_on_which_it_could_not_take_over(measured):
    sim = measured("abc")
    sim.apply({"name": "web", "standby": True})
    sim.run()

    def standby():
        return next(each.host for each in sim.snapshot().assignments() if each.goal == "standby")

    fill_disk(sim, first := standby())
    assert standby() != first


def test_the_hog_alone_is_moved_at_once_and_stays_available(measured):
    sim = relieving(measured([host("a"), host("b", memory=16 * G)]), hog=4, web=2, api=1.5)
    healthy = sim.watch_healthy("hog")
    sim.run(8)
    assert [home(sim, name) for name in ("hog", "web", "api")] == ["b", "a", "a"]
    assert min(healthy) == 1
    sim.run(60, tick=5)
    assert (reliefs(sim), sim.jobs(), sim.short_hosts()) == (
        [["default.hog"]],
        [("relieve", "done")],
        {},
    )
    assert "a is short of memory; moving 1 instance frees 4G" in messages(sim, "job")[0]


def test_of_those_that_would_be_enough_the_one_beyond_its_reservation_goes(measured):
    sim = relieving(measured(), {"name": "db", "memory": "5G"}, db=5, hog=2.5)
    sim.run(10)
    assert reliefs(sim) == [["default.hog"]]


def test_several_small_instances_go_one_after_another_within_the_limit(measured):
    web = {"name": "web", "instances": 10, "update_config": {"order": "stop-first"}}
    sim = relieving(measured(), web, web=0.25)
    healthy = sim.watch_healthy("web")
    sim.runtimes["a"].other_memory = int(4.9 * G)  # It must free 0.6G.
    sim.run(30)
    assert (reliefs(sim), min(healthy)) == ([["default.web"] * 3], 9)
    assert [name for _, name in sim.placed("web")].count("b") == 3


def test_nothing_moves_without_automatic_rebalancing_or_for_a_full_disk(measured):
    sim = relieving(measured(), hog=2)
    fill_disk(sim, "a")
    sim.run(20, tick=2)
    sim.operator.configure({"auto-rebalance": "no"})
    sim.runtimes["a"].other_memory = int(5.5 * G)
    sim.run(20, tick=2)
    assert (sim.short_hosts(), sim.jobs()) == ({"a": ["memory", "disk"]}, [])


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        (DATA, "its data is on a"),
        (DATA | {"disposable_data": True}, "it would lose its disposable data"),
        ({"movable": False}, "it has `movable: false`"),
        ({"host": "a"}, "pinned"),
        ({"min_available": 1, "on_disconnect": "wait"}, "hog must keep 1 available"),
        ({}, "b has no 7.5G to spare"),
    ],
)
def test_it_says_once_why_nothing_can_move(measured, keys, why):
    sim = measured([host("a"), host("b", memory=(32 if keys else 8) * G)])
    relieving(sim, {"name": "hog"} | keys, hog=7.5).run(80, tick=4)
    [message] = messages(sim, "unrelieved")
    assert "default.hog/0 uses 7.5G, but cannot move: " in message
    assert why in message
    assert sim.jobs() == []


def test_neighbours_leave_a_hog_that_cannot_move(measured):
    sim = relieving(measured(), {"name": "db"} | DATA, db=6, web=1.5)
    sim.run(10)
    assert (home(sim, "db"), home(sim, "web")) == ("a", "b")


def test_another_program_is_blamed_if_the_instances_use_too_little(measured):
    sim = relieving(measured(), web=0.1)
    sim.runtimes["a"].other_memory = int(7.7 * G)
    sim.run(30, tick=2)
    assert sim.jobs() == []
    assert "look for other programs there" in messages(sim, "unrelieved")[0]


def test_a_host_that_is_not_measured_takes_nothing(measured):
    sim = relieving(measured(), hog=3, web=4.5)
    usual = sim.samples_of
    sim.samples_of = lambda name: usual(name) if name == "a" else HostSamples(problem="silent")
    sim.run(20, tick=2)
    assert sim.jobs() == []


@pytest.mark.parametrize("delay", [0, 6])
def test_two_short_hosts_do_not_fill_one_target(measured, delay):
    """With the delay, the first host's moves are under way when the second falls short."""
    sim = measured("abc")
    start_on(sim, "b", {"name": "other"})
    relieving(sim, {"name": "web", "instances": 2, "update_config": {"monitor": 10}}, web=0.5)
    sim.runtimes["c"].other_memory = int(5.2 * G)  # It has 1.2G to spare.
    sim.runtimes["b"].other_memory = 6 * G
    use(sim, other=0.6)
    sim.run(6, tick=3)
    sim.runtimes["a"].other_memory = int(6.5 * G)
    sim.run(delay, tick=2)
    sim.runtimes["b"].other_memory = int(6.7 * G)
    sim.run(50, tick=2)
    assert len(sim.runtimes["c"].observe()) == 2  # of the three that would have to move
    assert sim.runtimes["c"].supplies()[0].free >= 1.6 * G


def test_a_leak_is_moved_twice_and_again_only_in_a_new_revision(measured):
    sim = relieving(measured("abcd"), hog=3)

    def overflow():
        sim.runtimes[home(sim, "hog")].other_memory = int(4.5 * G)
        sim.run(24, tick=2)

    overflow()
    overflow()
    sim.change_leader()
    sim.apply({"name": "hog", "memory": "200M"})
    overflow()
    assert len(reliefs(sim)) == 2
    assert "may have a leak" in messages(sim, "unrelieved")[0]
    sim.behave("hog:2", memory=3 * G)
    sim.apply({"name": "hog", "image": "hog:2", "host": home(sim, "hog")})
    sim.run()
    sim.apply({"name": "hog", "image": "hog:2"})
    sim.run(24, tick=2)
    assert len(reliefs(sim)) == 3


def test_a_move_that_fails_is_tried_less_and_less_often(measured):
    def fail(_task):
        raise RuntimeFailure("cannot pull hog")

    sim = relieving(measured(), {"name": "hog", "update_config": {"deadline": 4}}, hog=3)
    sim.runtimes["a"].other_memory = int(4.5 * G)
    sim.runtimes["b"].prepare = fail
    sim.run(160, tick=4)
    assert [state for _, state in sim.jobs()] == ["failed"] * 3
    snapshot = sim.snapshot()
    first, second, third = (snapshot.jobs[f"a{number}"] for number in (1, 2, 3))
    assert second.submitted - snapshot.status(first).ended >= 30
    assert third.submitted - snapshot.status(second).ended >= 60
    assert home(sim, "hog") == "a"


def slow_rebalance(sim):
    """Leaves a rebalance running, which holds the whole cluster."""
    slow = {"name": "slow", "instances": 4, "memory": "1G", "update_config": {"monitor": 1000}}
    start_on(sim, "b", slow)
    sim.operator.rebalance()
    sim.run(1)
    assert sim.jobs() == [("rebalance", "running")]


def test_it_waits_neither_for_a_rebalance_nor_for_a_free_job_slot(measured):
    sim = measured("abc")
    slow_rebalance(sim)
    sim.operator.configure({"max-running-jobs": "1"})
    relieving(sim, hog=3).runtimes["a"].other_memory = int(4.5 * G)
    sim.run(10)
    assert sorted(sim.jobs()) == [("rebalance", "running"), ("relieve", "done")]


def test_a_cancelled_relief_is_not_replaced_at_once(measured):
    hog = {"name": "hog", "update_config": {"monitor": 100}}
    sim = relieving(measured(), hog, hog=4, web=3.5)
    sim.run(8)
    sim.operator.cancel("a1")
    sim.run(60, tick=5)
    assert (sim.jobs(), home(sim, "hog")) == ([("relieve", "cancelled")], "a")


def test_a_relief_that_was_paused_past_its_shortage_moves_nothing(measured):
    sim = relieving(measured(), hog=4, web=3.5)
    sim.operator.add_filter(Filter("", "pause"))
    sim.run(8)
    use(sim, hog=1)
    sim.run(40, tick=5)
    sim.operator.remove_filter("1")
    sim.run()
    assert (sim.jobs(), home(sim, "hog")) == ([("relieve", "superseded")], "a")


def test_automatic_rebalancing_does_not_move_the_hog_back(measured):
    sim = measured([host("a"), host("b", memory=16 * G)])
    start_on(sim, "b", {"name": "fixed", "host": "b", "memory": "8G", "cpu": 4})
    relieving(sim, {"name": "hog", "memory": "1G", "cpu": 1}, hog=7.5)
    sim.run(10)
    assert home(sim, "hog") == "b"
    sim.operator.configure({"rebalance-gain": "0.001", "rebalance-settle": "20"})
    sim.run(150, tick=5)
    assert sim.jobs() == [("relieve", "done")]
    use(sim, hog=1)
    sim.run(60, tick=5)
    assert home(sim, "hog") == "a"
