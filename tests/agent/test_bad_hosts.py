"""An instance that fails to start is retried elsewhere, and a broken host is avoided."""

import json

import pytest
from msgspec.structs import replace

from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.operations.listings.views import Views
from serviced_sched.runtime.interface import RuntimeFailure
from tests.support.operations import explanation


@pytest.fixture
def broken(sim, monkeypatch):
    """Hosts a and b are half full, and nothing starts on c."""

    def fail(ref, task):
        raise RuntimeFailure("no space left on device")

    sim.apply(*({"name": f"on-{name}", "host": name, "memory": "4G"} for name in "ab"))
    sim.run(200, tick=50)
    monkeypatch.setattr(sim.runtimes["c"], "start", fail)
    return sim


def host_states(sim):
    return [row["state"] for row in Views(sim.snapshot()).hosts()]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"on_disconnect": "wait"},
        {"volumes": [{"source": "d", "target": "/d", "per_instance": True}]},
    ],
)
def test_an_instance_that_fails_to_start_moves_and_its_host_is_avoided(broken, keys):
    broken.apply({"name": "web", "instances": 3} | keys)
    broken.run(15)
    assert broken.services()["web"]["ready"] == 3
    assert host_states(broken) == ["ready", "ready", "avoided"]
    assert "c is avoided" in str(explanation(broken.snapshot(), "web", 0)["hosts"][-1])
    broken.apply({"name": "next"})
    broken.run(1)
    assert len(broken.placed("next")) == 1


def test_a_host_is_avoided_for_longer_each_time_until_something_starts_there(broken, monkeypatch):
    for number, pause in enumerate((60, 120)):
        broken.apply({"name": f"web{number}"})
        broken.run(10)
        broken.change_leader()
        broken.run(pause - 10, tick=10)
        assert host_states(broken)[2] == "avoided"
        broken.run(10)
        assert host_states(broken)[2] == "ready"
    monkeypatch.undo()
    broken.apply({"name": "last"})
    broken.run()
    assert broken.placed("last") == [(0, "c")]
    assert broken.snapshot().host_assignments["c"].suspicion is None


@pytest.mark.parametrize("fault", [{"pullable": False}, {"startable": False}, {"exits_after": 0}])
def test_a_bad_image_gets_no_host_avoided_and_is_moved_only_twice(sim, fault):
    sim.behave("bad", **fault)
    sim.apply({"name": "bad", "instances": 6})
    sim.run(400, tick=2)
    assert sum(event.kind == "replace" for event in sim.events()) == 2
    sim.behave("bad")
    sim.run(310, tick=10)
    assert sim.services()["bad"]["ready"] == 6
    assert not [event for event in sim.events() if event.kind == "avoided"]


def test_one_failing_service_does_not_get_a_working_host_avoided(simulate, monkeypatch):
    sim = simulate("ab")
    sim.apply({"name": "old", "host": "a", "memory": 0})
    sim.run(200, tick=50)
    start = sim.runtimes["a"].start

    def fail_some(ref, task):
        if task.image == "picky":
            raise RuntimeFailure("no such folder")
        start(ref, task)

    monkeypatch.setattr(sim.runtimes["a"], "start", fail_some)
    sim.apply({"name": "picky", "strategy": "pack", "instances": 2})
    sim.run(15)
    assert (sim.services()["picky"]["ready"], host_states(sim)) == (2, ["ready"] * 2)
    sim.apply({"name": "second", "image": "picky"})
    sim.run(15)
    assert host_states(sim)[0] == "avoided"


def test_an_instance_with_data_or_a_pin_is_not_moved(sim):
    sim.apply({"name": "db", "volumes": ["data:/data"]}, {"name": "pinned", "host": "c"})
    sim.run()
    before = [(assignment.host, assignment.serial) for assignment in sim.snapshot().assignments()]
    for name in ("db", "pinned"):
        sim.behave(name, exits_after=0)
    sim.run(60)
    assert [(each.host, each.serial) for each in sim.snapshot().assignments()] == before


def test_a_snapshot_file_keeps_everything_that_the_planner_uses(broken, tmp_path):
    path = tmp_path / "snapshot.json"
    broken.apply({"name": "web", "instances": 3, "on_disconnect": "stop"})
    for _ in range(8):
        broken.run(1)
        snapshot = broken.snapshot()
        path.write_text(json.dumps(snapshot_document(snapshot, broken.now)))
        read = load_snapshot(path)[0]
        without_claims = {replace(each, claims=()) for each in read.assignments()}
        assert without_claims == set(snapshot.assignments())
        assert all(read.report(each) == snapshot.report(each) for each in snapshot.assignments())
        assert read.avoided_until("c") == snapshot.avoided_until("c")
    assert snapshot.avoided_until("c")
