"""The store goes back to an earlier state. In most tests, nothing marks it as restored."""

import pytest
from msgspec.structs import replace

from serviced_sched.operations.listings.views import Views
from serviced_sched.store import layout
from serviced_sched.store.interface import Delete, Put, Record


def contents(sim):
    feed = sim.store.feed(lambda: None, folders=layout.FOLDERS)
    return {key: r for key, r in feed.poll().items() if not key.startswith(("leader/", "agents/"))}


def rewind(sim, saved):
    sim.cut(*sim.workers)
    sim.store.commit([Delete(key, record.version) for key, record in contents(sim).items()])
    sim.store.commit([Put(key, record.data, None) for key, record in saved.items()])
    sim.run(0)
    sim.change_leader()


NEWER = {"name": "web", "image": "v2", "instances": 4}, {"name": "new", "instances": 2}


@pytest.fixture
def later(sim):
    sim.apply({"name": "web", "image": "v1", "instances": 2}, {"name": "gone"})
    sim.run()
    saved = contents(sim)
    sim.apply(*NEWER, prune=True)
    sim.run(20)
    return sim, saved


@pytest.mark.parametrize("restarted", ["", "a", "abc"])
def test_nothing_is_stopped_or_started_until_the_brake_is_released(later, restarted):
    sim, saved = later
    before = sim.containers()
    rewind(sim, saved)
    sim.heal(*sim.workers)
    for name in restarted:
        sim.start_agent(name)
    sim.run(400, tick=10)
    assert (sim.containers(), sim.snapshot().restored) == (before, True)
    assert len(list(sim.snapshot().assignments())) == len(before)

    sim.apply(*NEWER, prune=True)
    sim.operator.release_brake()
    sim.run(20)
    assert sim.images("web") == ["v2"] * 4
    assert (sim.containers() == before) == (not restarted)  # Restarted agents forget what they run.
    assert all(row["settled"] for row in sim.services().values())


def test_a_worker_that_restarts_before_its_offer_is_adopted_starts_nothing(sim):
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    saved = contents(sim)
    sim.operator.scale("web", 0)
    sim.run()
    rewind(sim, saved)
    sim.heal(*sim.workers)
    for name in "abc":
        sim.workers[name][1].step(sim.now)
        sim.start_agent(name)
    sim.run(20)
    assert (sim.containers(), sim.snapshot().restored) == ([], True)


def test_a_worker_that_first_meets_the_store_once_it_is_restored_starts_no_instance_that_has_moved(
    sim,
):
    sim.apply({"name": "db", "on_disconnect": "wait"})
    sim.run()
    saved, [(_, home)] = contents(sim), sim.placed("db")
    sim.drain(home)
    sim.run(10)
    moved = sim.containers()
    assert [host for _, host, _ in moved] not in ([], [home])
    sim.kill_agent(home)
    rewind(sim, saved | {layout.RESTORED: Record(layout.EMPTY, 0)})
    sim.heal(*sim.workers)
    sim.start_agent(home)
    sim.run(20)
    assert sim.containers() == moved
    sim.operator.release_brake()
    sim.run(20)
    assert (sim.containers(), len(sim.starts("db"))) == (moved, 2)


def test_a_restored_assignment_with_no_container_returns_to_its_volume(sim):
    sim.apply({"name": "db", "volumes": ["data:/data"], "requires": 'name == "c"'})
    sim.run()
    sim.apply({"name": "db", "volumes": ["data:/data"]})
    sim.run()
    saved = contents(sim)
    for name, (_, worker) in list(sim.workers.items()):
        worker.stop_all()
        sim.kill_agent(name)
    rewind(sim, saved | {layout.RESTORED: Record(layout.EMPTY, 0)})
    for name in "abc":
        sim.start_agent(name)
    sim.run(20)
    assert sim.containers() == []
    sim.operator.release_brake()
    sim.run(5)
    assert sim.placed("db") == [(0, "c")]


def test_a_container_that_is_found_running_keeps_its_port_from_others(simulate):
    sim = simulate("a")
    sim.apply({"name": "web", "instances": 2, "ports": ["80:80"]})
    sim.run()
    saved = contents(sim)
    sim.operator.command("restart", ["web"])
    sim.run(10)
    sim.kill_agent("a")
    rewind(sim, saved)
    sim.start_agent("a")
    sim.run()
    sim.operator.release_brake()
    sim.run(20)
    assert [(row["state"], row["host"]) for row in sim.ps()] == [
        ("running", "a"),
        ("pending", None),
    ]


def test_an_instance_whose_lease_lapsed_does_not_return_once_a_restored_store_has_replaced_it(sim):
    sim.apply({"name": "db", "on_disconnect": "stop"})
    sim.run()
    saved, [(_, home)] = contents(sim), sim.placed("db")
    sim.run(30)
    rewind(sim, saved)
    sim.heal(*sim.workers.keys() - {home})
    sim.workers[home][0].store.is_cut = True
    sim.run(70)
    moved = sim.containers()
    assert [host for _, host, _ in moved] not in ([], [home])
    sim.heal(home)
    sim.run(20)
    assert (sim.containers(), len(sim.starts("db"))) == (moved, 2)


def test_a_release_alone_returns_to_the_restored_definitions(later):
    sim, saved = later
    unknown = sim.containers("new")
    rewind(sim, saved)
    sim.heal(*sim.workers)
    sim.run()
    sim.operator.release_brake()
    sim.run(20)
    assert (sim.images("web"), len(sim.placed("gone"))) == (["v1"] * 2, 1)
    assert sim.containers("new") == unknown
    listed = [row for row in Views(sim.snapshot()).instances() if "no definition" in row["reason"]]
    assert [(row["service"], row["state"]) for row in listed] == [("new", "running")] * 2


def test_a_worker_keeps_its_containers_if_a_rewound_document_has_a_higher_generation(later):
    sim, saved = later
    before = [each for each in sim.containers() if each[1] == "a"]
    rewind(sim, saved | {"assignments/a": with_higher_generation(sim, saved["assignments/a"])})
    sim.heal(*sim.workers)
    sim.run(20)
    assert [each for each in sim.containers() if each[1] == "a"] == before


def with_higher_generation(sim, record):
    document = f'{{"generation":99,"next_serial":99,"cluster":"{sim.scheduler.cluster}"}}'
    return record._replace(data=document.encode())


def test_a_store_that_has_lost_nothing_needs_no_release(sim):
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    rewind(sim, contents(sim))
    sim.heal(*sim.workers)
    sim.run()
    assert not sim.snapshot().restored


def test_a_worker_does_not_obey_an_offer_that_was_forged_in_its_name(later):
    sim, saved = later
    before = sim.containers()
    rewind(sim, saved)
    sim.heal(*sim.workers)
    sim.workers["a"][1].step(sim.now)
    record, report = sim.store.read(["status/a"])["status/a"], sim.snapshot().reports["a"]
    forged = replace(report, ahead=replace(report.ahead, assignments=()))
    sim.store.commit([Put("status/a", layout.encode(forged), record.version)])
    sim.leader.step(sim.scheduler.cluster)
    assert sim.snapshot().host_assignments["a"].assignments == ()
    sim.run(20)
    assert sim.containers() == before
    assert sim.snapshot().host_assignments["a"].assignments == report.ahead.assignments != ()
