"""The leader's records of the cluster network follow the services, copies and hosts."""

from tests.support.builders import networked_host


def test_a_service_has_a_stable_address_and_its_instances_are_members(simulate):
    sim = simulate([networked_host(name) for name in "abc"])
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    snapshot = sim.snapshot()
    record = snapshot.endpoints["default.web"]
    assert record.address.startswith("10.192.")
    assert [member.host for member in record.members] == ["a", "b", "c"]
    assert sorted(snapshot.peers) == ["a", "b", "c"]
    assert sim.mirror.networks["default.default"].subnets == {
        host: (document.subnets[0].cidr,) for host, document in snapshot.assignments.items()
    }
    assert (sorted(sim.mirror.ingress), sim.mirror.corrupt) == (["hosts", "ports"], {})
