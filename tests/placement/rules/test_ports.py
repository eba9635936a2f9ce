from pathlib import Path

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.task import Port, Task
from tests.support.builders import cluster, reasons, service, where


def service_on_port(name, *addresses, **fields):
    ports = tuple(Port(80, 8080, host_ip=address) for address in addresses)
    return service(name, task=Task(image=name, ports=ports), **fields)


def test_one_port_on_two_addresses_does_not_clash():
    path = Path(__file__).parents[2] / "data/faults/same-port-two-addresses.yaml"
    outcome = preview(load_snapshot(path)[0], 0).outcome
    assert [assignment.service for assignment in outcome.assignments()] == [
        "ports.inner",
        "ports.outer",
    ]


@pytest.mark.parametrize(
    "addresses",
    [["10.0.0.1"], ["::ffff:10.0.0.1"], ["10.0.0.2", "10.0.0.1"], [""], ["0.0.0.0"], ["::"]],
)
@pytest.mark.parametrize(("first", "second"), ["xy", "yx"])
def test_the_same_address_a_wildcard_and_the_default_clash(addresses, first, second):
    services = [service_on_port("x", "10.0.0.1"), service_on_port("y", *addresses)]
    outcome = preview(cluster("a", services, {first: "a"}), 0).outcome
    assert reasons(outcome, second) == {0: f"a has port 8080/tcp taken by default.{first}/0"}


def test_a_stored_claim_with_no_address_holds_the_port_on_all_addresses():
    snapshot = cluster(
        "a", [service_on_port("x", "10.0.0.1"), service_on_port("y", "10.0.0.2")], {"x": "a"}
    )
    document = snapshot.host_assignments["a"]
    stored = replace(document.assignments[0], claims=("port:8080/tcp",))
    snapshot.host_assignments["a"] = replace(document, assignments=(stored,))
    assert where(preview(snapshot, 0).outcome, "y") == {}


@pytest.mark.parametrize(("address", "failures"), [("10.0.0.2", 0), ("10.0.0.1", 2)])
def test_a_repair_may_share_a_port_number(address, failures):
    services = [service_on_port("x", "10.0.0.1"), service_on_port("y", address)]
    snapshot = cluster("ab", services, {"x": "a", "y": "b"})
    assert len(check(snapshot, 0, "host", 5).failures) == failures


def test_the_solver_knows_which_addresses_clash():
    services = [
        service_on_port("x", "10.0.0.1"),
        service_on_port("y", "10.0.0.2"),
        service_on_port("z", ""),
    ]
    result = optimize(cluster("ab", services), 0, 30)
    assert (result.ordinary.placed.total(), result.best.placed.total()) == (2, 3)
    assert (result.status, result.notes) == ("optimal", [])
