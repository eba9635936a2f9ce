import dns.message
import dns.rcode
import pytest

from serviced_sched.agent.network.container_dns import ContainerResolver
from serviced_sched.model.network_records import NetworkRecord, ServiceEndpoints
from serviced_sched.model.network_view import HostView
from tests.support.network_views import container, member

CLIENT, INTERNAL, OWN_DNS, PROXY = (f"10.192.32.{n}" for n in (2, 10, 18, 26))
WEB = (
    member(0, "10.192.40.2", names=("web-0", "0123456789ab")),
    member(1, "10.192.40.3"),
    member(2, "10.192.40.4", serving=False),
)
VIEW = HostView(
    containers=(
        container(CLIENT, networks=("shop.default", "@edge")),
        container(INTERNAL, internal=True),
        container(OWN_DNS, has_own_dns=True),
        container(PROXY, "proxy", ("@edge",)),
    ),
    networks={
        "shop.default": NetworkRecord(
            services={
                "shop.web": ("www.Internal", "db"),
                "shop.db": (),
                "shop.pool": (),
                "shop.remapped": (),
                "shop.process": (),
            }
        ),
        "@edge": NetworkRecord(
            services={"shop.web": (), "old.web": (), "new.web": (), "new.shop_web": ("tasks.web",)}
        ),
    },
    endpoints={
        "shop.web": ServiceEndpoints("10.192.1.1", WEB, ports=((80, "tcp"),), order=5),
        "shop.db": ServiceEndpoints("10.192.1.2"),
        "shop.pool": ServiceEndpoints("", WEB),
        "shop.remapped": ServiceEndpoints("10.192.1.3", renumbered=True),
        "shop.process": ServiceEndpoints(hosts=("198.51.100.7",)),
        "old.web": ServiceEndpoints("10.192.1.4", order=1),
        "new.web": ServiceEndpoints("10.192.1.5", order=9),
        "new.shop_web": ServiceEndpoints("10.192.1.6", order=0),
    },
)


def ask(name, client=CLIENT, kind="A"):
    """Returns the records, or who should answer instead, or the error code."""
    answer = ContainerResolver(VIEW).answer(dns.message.make_query(name, kind), client)
    if isinstance(answer, str):
        return answer
    if answer.rcode():
        return dns.rcode.to_text(answer.rcode())
    return sorted(record.to_text() for records in answer.answer for record in records)


@pytest.mark.parametrize(
    "name", ["web", "WEB", "shop_web", "www.internal", "web.shop.serviced.internal"]
)
def test_each_name_gives_the_stable_address(name):
    assert ask(name) == ["10.192.1.1"]


@pytest.mark.parametrize("name", ["tasks.web", "tasks.shop_web", "pool"])
def test_tasks_and_dnsrr_give_the_instances_that_serve(name):
    assert ask(name) == ["10.192.40.2", "10.192.40.3"]


def test_an_index_resolves_before_its_instance_serves():
    assert ask("2.web") == ask("2.web.shop.serviced.internal") == ["10.192.40.4"]
    assert ask("3.web") == "NXDOMAIN"


def test_a_service_without_instances_is_not_forwarded_upstream():
    assert (ask("db"), ask("tasks.db"), ask("db", kind="AAAA")) == (["10.192.1.2"], [], [])


def test_a_service_without_cluster_addresses_leads_to_its_hosts():
    assert ask("process") == ["198.51.100.7"]


def test_a_name_leads_to_one_app_only():
    assert ask("web", PROXY) == ["10.192.1.4"]
    assert ask("shop_web", PROXY) == ["10.192.1.1"]
    assert ask("new_web", PROXY) == ["10.192.1.5"]


def test_host_names_and_short_ids_resolve_within_the_app():
    assert ask("web-0") == ask("0123456789ab") == ["10.192.40.2"]
    assert ask("web-0", PROXY) == "upstream"


def test_srv_gives_the_containers_ports():
    assert ask("web", kind="SRV") == ["0 1 80 0.shop_web.", "0 1 80 1.shop_web."]
    assert ask("_81._tcp.web.shop.serviced.internal", kind="SRV") == [
        f"0 1 81 {index}.web.shop.serviced.internal." for index in (0, 1)
    ]


def test_other_full_names_are_referred_to_the_agent_for_published_ports():
    assert ask("remapped.shop.serviced.internal") == "agent"
    assert ask("db.shop.serviced.internal", PROXY) == "agent"
    assert ask("remapped") == ["10.192.1.3"]


def test_outside_names_are_passed_on_unless_the_container_is_internal():
    answers = [ask("example.org", client) for client in (CLIENT, OWN_DNS, INTERNAL)]
    assert answers == ["upstream", "own servers", "NXDOMAIN"]


def test_no_reverse_lookup_of_a_cluster_address_goes_outside():
    assert ask("2.40.192.10.in-addr.arpa", kind="PTR") == "NXDOMAIN"
    assert ask("1.2.0.192.in-addr.arpa", kind="PTR") == ask("x.in-addr.arpa") == "upstream"
