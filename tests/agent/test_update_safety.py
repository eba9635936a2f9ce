"""An update takes down at most one instance, whatever else happens meanwhile."""

from math import inf

import pytest

from tests.support.builders import G, host

WEB = {"name": "web", "instances": 3, "healthcheck": {"test": "true"}}
ZK = {"name": "zk", "change_options": ["restartAllOnInstanceChanged"]}


def ready(sim):
    return sim.services()["web"]["ready"]


def test_instances_that_became_ready_during_an_image_pull_are_replaced_in_turn(sim):
    sim.behave("web", healthy_after=inf)
    sim.behave("bad", pullable=False)
    sim.apply(WEB)
    sim.run(40)
    sim.apply(WEB | {"image": "bad"})
    sim.run()
    sim.behave("web")
    sim.run(20)
    assert ready(sim) == 3
    sim.behave("bad", healthy_after=inf)
    sim.run(100)
    assert ready(sim) == 2


def test_a_short_outage_of_the_host_of_a_bad_instance_does_not_let_the_update_continue(sim):
    sim.behave("bad", healthy_after=inf)
    sim.apply(WEB)
    sim.run()
    sim.apply(WEB | {"image": "bad"})
    sim.run()
    sim.kill_agent("a")
    sim.run()
    sim.start_agent("a")
    sim.runtimes["a"].down = True
    sim.run()
    assert (ready(sim), len(sim.removals("web"))) == (2, 1)


def test_a_service_changed_while_paused_is_replaced_in_turn_when_resumed(sim):
    sim.behave("bad", healthy_after=inf)
    sim.apply(WEB)
    sim.run()
    sim.operator.command("pause", ["web"])
    sim.run()
    sim.apply(WEB | {"image": "bad"})
    sim.operator.command("start", ["web"])
    sim.run(20)
    assert ready(sim) == 2


def test_a_restart_of_all_instances_stops_every_old_one_before_any_new_one_runs(sim):
    sim.apply(ZK | {"instances": 2})
    sim.run()
    old = set(sim.containers())
    mixed = []
    sim.invariants.append(lambda: mixed.append(len({each in old for each in sim.containers()}) > 1))
    sim.operator.scale("zk", 3)
    sim.run()
    assert not any(mixed)
    assert len(set(sim.containers()) - old) == 3


def test_a_restart_of_all_instances_keeps_its_room_while_a_slow_host_stops(simulate):
    sim = simulate([host(name, memory=2 * G) for name in "ab"])
    sim.apply(ZK | {"instances": 4}, {"name": "junk", "instances": 2})
    sim.run()
    sim.operator.scale("zk", 3)
    for _ in range(4):
        sim.turn()
        slow = sim.workers.pop("b")
        sim.run(5)
        sim.workers["b"] = slow
    sim.run()
    assert (len(sim.placed("zk")), len(sim.placed("junk"))) == (3, 1)


def test_a_restart_of_all_instances_stops_nothing_until_the_image_is_pulled(sim):
    sim.behave("missing", pullable=False)
    sim.apply(ZK | {"instances": 2})
    sim.run()
    before = sim.containers()
    sim.apply(ZK | {"instances": 3, "image": "missing"})
    sim.run(30)
    assert sim.containers() == before


def test_scaling_down_keeps_instance_zero_if_the_others_would_restart_for_it(sim):
    sim.apply(
        ZK
        | {
            "instances": 3,
            "strategy": "require-separate",
            "change_options": ["restartAllOnInstanceZeroDown"],
        }
    )
    sim.run()
    sim.kill_agent("a")
    sim.run(70)
    sim.operator.scale("zk", 2)
    sim.start_agent("a")
    sim.run()
    assert [index for index, _ in sim.placed("zk")] == [0, 1]


def test_applying_a_revision_just_as_it_is_deleted_stores_it_again(sim, monkeypatch):
    for number in range(1, 13):  # This pushes the first version out of the history.
        sim.apply({"name": "web", "image": f"v{number}"})
        sim.run()
    commit = sim.store.commit

    def clean_up_first(operations):
        monkeypatch.undo()
        sim.run(300, tick=100)
        commit(operations)

    monkeypatch.setattr(sim.store, "commit", clean_up_first)
    sim.apply({"name": "web", "image": "v1"})
    sim.run()
    assert (sim.services()["web"]["image"], len(sim.starts("web"))) == ("v1", 13)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"host": "b"}, "they stay until `restart default.web`"),
        ({"memory": "9G"}, "overfills 1 host"),
    ],
)
def test_a_change_that_moves_nothing_gives_a_warning(sim, change, warning):
    sim.apply({"name": "web"})
    sim.run()
    (actual,) = sim.apply({"name": "web"} | change)["warnings"]
    assert warning in actual
