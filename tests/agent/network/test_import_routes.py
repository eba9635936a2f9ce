from ipaddress import ip_address

import pytest

from serviced_sched.agent.network.import_routes import importer_of, routes_of
from serviced_sched.model.imports import Import
from serviced_sched.model.network_records import NetworkMember, ServiceEndpoints
from serviced_sched.model.task import Task

STABLE = "10.0.0.1"
EACH = Import("zk", "@{index+2181}", "@{index+3181}", address="ZK@{index+1}:2181", each=True)


def exporter(*members, address=STABLE, **fields):
    """Each member is a tuple of its index, its address and its state."""
    listed = tuple(NetworkMember(index, "a", *rest) for index, *rest in members)
    return ServiceEndpoints(address, listed, **fields)


TWO = exporter((0, "a", "serving"), (1, "b", "idle"))


def routes(imports, index=0, own_ports=(), **services):
    task = Task(image="web", imports=tuple(imports), own_ports=own_ports)
    known = {f"shop.{name}": record for name, record in services.items()}
    return routes_of(importer_of("shop.web", index, task), known)


def table(*arguments, **keywords):
    """Returns the destinations of each NAME:PORT."""
    redirects, names = routes(*arguments, **keywords)
    name_of = {address: name for name, address in names.items()} | {"127.0.0.1": "localhost"}
    return {
        f"{name_of[each.address]}:{each.port}": [f"{to}:{port}" for to, port in each.destinations]
        for each in redirects
    }


@pytest.mark.parametrize(
    ("wanted", "record", "destinations"),
    [
        (Import("db", 1, 2), TWO, [f"{STABLE}:2"]),
        (Import("db", 1, 2), exporter((0, "a", "serving"), (1, "b", "idle"), address=""), ["a:2"]),
        (Import("db", 1, "@{index+2}"), exporter((3, "a", "serving")), ["a:5"]),
        (Import("db", 1, 2, instance=1), TWO, ["b:2"]),
        (Import("db", 1, 2), exporter(hosts=("192.0.2.1", "2001:db8::1")), ["192.0.2.1:2"]),
    ],
)
def test_a_plain_import_uses_the_stable_address_where_possible(wanted, record, destinations):
    assert table([wanted], db=record) == {"localhost:1": destinations}


def test_an_import_of_an_unknown_service_keeps_its_name_and_leads_nowhere():
    assert table([Import("db", 1, 2, address="pg:3")]) == {"localhost:1": [], "pg:3": []}


def test_two_exporters_are_balanced_by_instance():
    other = exporter((0, "c", "serving"), (1, "d", "serving"))
    imports = [Import("db", 1, 2), Import("db2", 1, 3)]
    assert table(imports, db=TWO, db2=other) == {"localhost:1": ["a:2", "c:3", "d:3"]}


def test_each_instance_gets_a_port_and_a_name_even_before_it_is_healthy():
    assert table([EACH], zk=TWO) == {
        "localhost:2181": ["a:3181"],
        "localhost:2182": ["b:3182"],
        "zk1:2181": ["a:3181"],
        "zk2:2181": ["b:3182"],
    }


@pytest.mark.parametrize(
    ("old", "new", "chosen"),
    [("serving", "idle", "old"), ("serving", "serving", "new"), ("idle", "idle", "new")],
)
def test_an_instances_port_goes_to_its_successor_unless_only_the_old_one_serves(old, new, chosen):
    moving = exporter((0, "old", old), (0, "new", new))
    assert table([EACH], zk=moving)["localhost:2181"] == [f"{chosen}:3181"]


def test_a_port_on_which_the_instance_listens_is_not_taken():
    found = table([EACH], 1, ("@{index+2181}",), zk=TWO)
    assert found.keys() == {"localhost:2181", "zk1:2181", "zk2:2181"}


def test_the_first_import_keeps_a_port_that_two_need_after_scaling():
    found = table([Import("db", 2182, 2), EACH], db=TWO, zk=TWO)
    assert found["localhost:2182"] == [f"{STABLE}:2"]


def test_an_index_whose_port_would_be_too_high_gets_none():
    wanted = Import("zk", "@{index+65535}", 1, each=True)
    assert table([wanted], zk=TWO) == {"localhost:65535": ["a:1"]}


def test_an_import_may_be_for_one_instance():
    imports = [Import("db", 1, 2, instance=n, for_instance=n) for n in (0, 1)]
    assert [table(imports, index, db=TWO) for index in (1, 2)] == [{"localhost:1": ["b:2"]}, {}]


def test_names_have_distinct_loopback_addresses_that_scaling_leaves_alone():
    many = exporter(*((index, "a", "serving") for index in range(10_000)))
    few, all_names = routes([EACH], zk=TWO).names, routes([EACH], zk=many).names
    assert few.items() <= all_names.items()
    assert len(set(all_names.values())) == 10_000
    assert all(ip_address(address).is_loopback for address in all_names.values())
