"""The leader and the workers never run more instances on a host than it has licences for."""

import pytest

from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.errors import BadInput
from tests.support.builders import host

CAD = {"name": "cad", "resources": {"licences": 1}}


@pytest.fixture
def licensed(simulate):
    def make(**licences):
        sim = simulate([host(name, resources={"licences": n}) for name, n in licences.items()])

        def never_too_many():
            running = [at for _, at, _ in sim.containers()]
            assert all(running.count(name) <= most for name, most in licences.items())

        sim.invariants.append(never_too_many)
        return sim

    return make


def test_an_update_that_starts_first_needs_a_licence_for_both(licensed):
    sim, policy = licensed(a=1, b=1), {"update_config": {"order": "start-first"}}
    sim.apply(CAD | policy)
    sim.run()
    healthy = sim.watch_healthy("cad")
    sim.apply(CAD | policy | {"image": "cad:2"})
    sim.run(10)
    assert (sim.images("cad"), sim.placed("cad"), min(healthy)) == (["cad:2"], [(0, "b")], 1)


def test_an_update_with_no_spare_licence_stops_first(licensed):
    sim = licensed(a=2, b=0)
    sim.apply(CAD | {"instances": 2})
    sim.run()
    sim.apply(CAD | {"instances": 2, "image": "cad:2"})
    sim.run(15)
    assert sim.images("cad") == ["cad:2"] * 2


def test_a_licence_is_free_only_once_its_holder_has_stopped(licensed):
    sim = licensed(a=1)
    sim.apply(CAD, CAD | {"name": "next"})
    sim.run()
    sim.operator.command("stop", ["cad"])
    sim.run()
    assert (sim.placed("cad"), sim.placed("next")) == ([], [(0, "a")])


def test_a_drain_moves_only_to_a_free_licence(licensed):
    sim = licensed(a=1, b=0, c=1)
    sim.apply(CAD)
    sim.run()
    sim.drain("a")
    sim.run(10)
    assert sim.placed("cad") == [(0, "c")]
    sim.drain("c")
    sim.run(10)
    assert sim.placed("cad") == [(0, "c")]
    assert "b has no licences" in str(sim.job("2"))


def test_a_larger_amount_restarts_nothing_and_warns_of_an_overfull_host(licensed):
    sim = licensed(a=2)
    sim.apply(CAD | {"instances": 2, "oversubscribe": True})
    sim.run()
    before = sim.containers()
    result = sim.apply(CAD | {"instances": 2, "oversubscribe": True, "resources": {"licences": 2}})
    sim.run()
    assert "overfills 1 host" in str(result)
    assert sim.containers() == before


def test_a_misspelt_name_is_refused_and_a_new_one_gets_a_warning(licensed):
    sim, typo = licensed(a=1), CAD | {"resources": {"licenses": 1}}
    with pytest.raises(BadInput, match=r"no host has the resource licenses; did you mean licences"):
        sim.apply(typo)
    assert "licenses" not in str(sim.apply(typo | {"allow_unknown": ["licenses"]}))
    assert "`--resource bandwidth=N`" in str(sim.apply(CAD | {"resources": {"bandwidth": 1}}))


def test_a_name_that_hosts_offer_as_a_kind_of_device_asks_for_devices(simulate):
    devices = tuple(Device(f"fpga{n}", "fpga", path="/dev/null") for n in range(2))
    sim = simulate([host("a", devices=devices, resources={"licences": 1})])
    sim.apply({"name": "cad", "devices": [{"kind": "fpga", "count": 2}]})
    sim.run()
    before = sim.containers()
    sim.apply({"name": "cad", "resources": {"fpga": 2, "licences": 1}})
    sim.run()
    cad = sim.snapshot().services["default.cad"]
    assert (cad.task.devices, cad.resources) == ((DeviceRequest("fpga", 2),), {"licences": 1})
    assert sim.containers() == before != []
