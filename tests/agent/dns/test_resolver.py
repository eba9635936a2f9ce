"""DNS on hosts without the cluster network, from service definitions to the agent's answers."""

import dns.flags
import dns.message
import dns.rcode
import pytest

from serviced_sched.agent.dns.resolver import RecordCache, answer
from serviced_sched.store.records import BACKENDS
from tests.support.builders import host

A, B, C = (f"10.0.0.{n}" for n in (1, 2, 3))
FORWARDED, OUTSIDER = "forwarded", None
PROXY = {"proxy": {"external": True}}


@pytest.fixture
def sim(simulate):
    return simulate([host(name, address=f"10.0.0.{n}") for n, name in enumerate("abc", 1)])


def db(on, app="shop", **keys):
    return {"name": "db", "app": app, "host": on, "ports": ["5432:5432"]} | keys


def web(app="shop", **keys):
    return {"name": "web", "app": app} | keys


def resolve(sim, client, name, kind="A"):
    """Returns the answer that a container of the service `client` gets."""
    service = client and sim.snapshot().services[client]
    group = service and service.task.group(service.app, service.name)
    records = RecordCache(sim.store, lambda: True, lambda: 0)
    if not (response := answer(dns.message.make_query(name, kind), group, records)):
        return FORWARDED
    assert response.flags & dns.flags.AA, "Docker would ask the next server"
    found = sorted(str(each) for rrset in response.answer for each in rrset)
    return " ".join(found) or dns.rcode.to_text(response.rcode())


def test_every_form_of_a_name_leads_to_the_services_host(sim):
    on_default = {"default": {"aliases": ["0.sql"]}}
    sim.apply(db("b", aliases=["Pg.internal"], networks=on_default), web())
    sim.run()
    names = "db tasks.db 0.db shop_db tasks.shop_db pg.internal 0.pg.internal 0.sql"
    assert {resolve(sim, "shop.web", name) for name in names.split()} == {B}
    assert resolve(sim, OUTSIDER, "pg.internal.shop.serviced.internal") == B
    assert resolve(sim, "shop.web", "1.db") == "NXDOMAIN"
    assert (
        resolve(sim, "shop.web", "_5432._tcp.db", "SRV") == "0 1 5432 0.db.shop.serviced.internal."
    )
    assert {resolve(sim, "shop.web", name) for name in ("printer", "db.example", ".")} == {
        FORWARDED
    }


def test_a_short_name_is_known_only_on_the_networks_that_it_is_on(sim):
    front, back = {"front": {"internal": False}}, {"back": {"internal": False, "aliases": ["pg"]}}
    both = {"name": "api", "app": "shop", "networks": front | {"back": {"internal": False}}}
    sim.apply(db("b", networks=back), web(networks=front), both, {"name": "plain", "app": "shop"})
    sim.run()
    clients = ("shop.api", "shop.web", "shop.plain")
    for name in ("db", "pg", "tasks.db"):
        assert [resolve(sim, client, name) for client in clients] == [B, FORWARDED, FORWARDED]


def test_on_a_shared_network_the_clients_own_app_comes_first(sim):
    sim.apply(db("a", networks=PROXY), web(networks=PROXY), web("edge", networks=PROXY))
    sim.run()
    assert resolve(sim, "edge.web", "db") == A
    sim.apply(db("b", "blog", networks=PROXY))
    sim.run()
    assert resolve(sim, "shop.web", "db") == A
    assert [resolve(sim, "edge.web", name) for name in ("db", "blog_db")] == ["NXDOMAIN", B]


def test_apps_that_differ_in_case_never_get_each_others_database(sim):
    def answers():
        sim.run()
        names = ("db", "db.shop.serviced.internal")
        found = [
            {resolve(sim, client, name) for name in names} for client in ("Shop.web", "shop.web")
        ]
        return [
            *found,
            {resolve(sim, OUTSIDER, f"db.{a}.serviced.internal") for a in ("Shop", "shop")},
        ]

    sim.apply(db("a", "Shop"), web("Shop"), web())
    assert answers() == [{A}, {FORWARDED, "NXDOMAIN"}, {A}]
    sim.apply(db("b", instances=0))
    assert answers() == [{A}, {"NXDOMAIN"}, {"NXDOMAIN"}]
    sim.apply(db("b", instances=1))
    assert answers() == [{A}, {B}, {"NXDOMAIN"}]
    sim.change_leader()
    sim.operator.command("stop", ["Shop.db"])
    assert answers() == [{"NXDOMAIN"}, {B}, {"NXDOMAIN"}]
    sim.operator.command("remove", ["Shop.db"])
    assert answers() == [{FORWARDED, "NXDOMAIN"}, {B}, {B}]
    assert list(sim.cache.table(BACKENDS)) == ["shop.db"]


def test_a_short_name_gives_no_address_if_the_port_is_published_under_another_number(sim):
    sim.apply(db("a", ports=["15432:5432"]), web(), db("a", "blog"))
    sim.run()
    assert resolve(sim, "shop.web", "db") == "NOERROR"
    assert resolve(sim, "shop.web", "db", "SRV") == "0 1 15432 0.db.shop.serviced.internal."
    assert resolve(sim, "shop.web", "0.db.shop.serviced.internal") == A


@pytest.mark.parametrize(
    "keys", [{"healthcheck": {"test": "true"}}, {"instances": 0}, {"ports": []}]
)
def test_a_service_with_no_healthy_instance_is_not_forwarded_upstream(sim, keys):
    sim.behave("db", healthy_after=1000)
    sim.apply(db("c", aliases=["db.example"], **keys), web())
    sim.run(5)
    assert {resolve(sim, "shop.web", name) for name in ("db", "db.example")} == {"NXDOMAIN"}
