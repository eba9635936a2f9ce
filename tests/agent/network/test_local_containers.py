from serviced_sched.agent.network.local_containers import local_containers
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.network import Group, Subnet
from serviced_sched.runtime.interface import ContainerLink, CopyRef, Observed

GROUP = Group("shop", ("shop.default",))
ASSIGNMENTS = tuple(Assignment("shop.web", serial, "a", serial, "r") for serial in (1, 2, 3))
DOCUMENT = HostAssignments(
    assignments=ASSIGNMENTS, subnets=(Subnet("10.192.32.0/29", GROUP, (1, 2, 3)),)
)


def seen(serial, address="", name_server="172.18.0.1"):
    link = ContainerLink(address, name_server, 100 + serial, True) if address else None
    state = "running" if address else "exited"
    return Observed(
        CopyRef("shop.web", serial, serial), "id", state, link=link, name_server=name_server
    )


def test_a_container_has_its_address_before_it_exists():
    found = local_containers(DOCUMENT, {}, {})
    assert [(each.real_address, each.name_server) for each in found] == [
        (f"10.192.32.{last}", "10.192.32.1") for last in (2, 3, 4)
    ]


def test_stopped_containers_of_a_local_bridge_expect_its_lowest_free_addresses():
    found = local_containers(DOCUMENT, {}, {1: seen(1), 2: seen(2, "172.18.0.3"), 3: seen(3)})
    assert [each.own_address for each in found] == ["172.18.0.2", "172.18.0.3", "172.18.0.4"]
    assert [each.address for each in found] == ["10.192.32.2", "10.192.32.3", "10.192.32.4"]


def test_an_unassigned_container_keeps_its_address_while_it_exists():
    running = {2: seen(2, "10.192.32.3", "10.192.32.1")}
    earlier = local_containers(DOCUMENT, {}, running)
    assert local_containers(HostAssignments(), {}, running, earlier) == earlier[1:2]
    assert local_containers(HostAssignments(), {}, {}, earlier) == ()
