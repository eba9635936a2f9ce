"""A worker copes when its clock was ahead and is set back."""

from serviced_sched.runtime.interface import RuntimeFailure

DAY = 86400


def set_back(sim, seconds):
    sim.now, sim.jumped = sim.now - seconds, -seconds


def test_an_update_does_not_wait_for_the_time_that_a_fast_clock_showed(sim):
    web = {"name": "web", "instances": 2, "update_config": {"monitor": "10s"}}
    sim.apply(web | {"image": "v1"})
    sim.run(15)
    sim.apply(web | {"image": "v2"})
    sim.run(3)
    assert sim.images("web") == ["v1", "v2"]
    set_back(sim, DAY)
    sim.run(8)
    assert sim.images("web") == ["v1", "v2"]
    sim.run(5)
    assert sim.images("web") == ["v2", "v2"]


def test_a_removal_that_failed_is_tried_again(sim, monkeypatch):
    def refuse(ref):
        raise RuntimeFailure("busy")

    sim.apply({"name": "web"})
    sim.run()
    [(_, home)] = sim.placed("web")
    with monkeypatch.context() as patch:
        patch.setattr(sim.runtimes[home], "remove", refuse)
        sim.apply({"name": "web", "instances": 0})
        sim.run(3)
    assert sim.placed("web") == [(0, home)]
    set_back(sim, DAY)
    sim.run(3)
    assert sim.placed("web") == []
