"""A container with DNS servers of its own, on the real Docker engine and the agent's real DNS."""

import os
import re

import dns.message
import dns.rrset
import pytest

from serviced_sched.agent.dns.server import NameServer
from serviced_sched.agent.dns.transport import PORT, bind
from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.network import Group
from serviced_sched.runtime.docker.local_bridges import LocalBridges
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import CopyRef, DnsClient
from tests.runtime.benches import Bench
from tests.support.containers import remove_cluster
from tests.support.dns_records import FixedRecords

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root may listen on port 53")

NEIGHBOUR, CLIENT, PLAIN = (CopyRef(f"shop.{name}", 0, n) for n, name in enumerate("ncp", 1))
FROM_HOSTS_RESOLVER, FROM_OWN_SERVER = "192.0.2.1", "192.0.2.9"
ELSEWHERE = {"shop.db": [Backend(0, "b", "192.0.2.7", 5432, 5432)]}


class FixedAnswerServer(NameServer):
    """Resolves every name but the services' to one address, which shows who answered."""

    def __init__(self, address, services):
        super().__init__(FixedRecords(services), [])
        self._address = address

    async def _forward(self, query):
        response = dns.message.make_response(query, recursion_available=True)
        response.answer = [dns.rrset.from_text(query.question[0].name, 9, "IN", "A", self._address)]
        return response


@pytest.fixture
def names():
    server = FixedAnswerServer(FROM_HOSTS_RESOLVER, ELSEWHERE)
    yield server
    for network in list(server._serving):
        server.withdraw(network)


@pytest.fixture
def own_server(docker_client, bench):
    """Yields a DNS server's address. Docker uses only port 53, so it gets a network of its own."""
    network = docker_client.networks.create(f"serviced-sched-test-{bench.cluster}")
    server, address = (
        FixedAnswerServer(FROM_OWN_SERVER, {}),
        network.attrs["IPAM"]["Config"][0]["Gateway"],
    )
    try:
        server.listen(bind(address, PORT), "own", "", lambda _: DnsClient(Group("own", ())))
        yield address
    finally:
        server.withdraw("own")
        network.remove()


@pytest.fixture
def bench(docker_client, busybox_image, names):
    def runtime(cluster, host):
        return DockerRuntime(cluster, host, "127.0.0.1", LocalBridges(cluster, host, names))

    bench = Bench(runtime, image=busybox_image, pull_policy="never")
    yield bench
    remove_cluster(docker_client, bench.cluster)


def addresses(output):
    return re.findall(r"Name:.*\nAddress: (\S+)", output)


def test_services_come_from_the_agent_and_other_names_from_its_own_server(bench, own_server):
    bench.run(ref=NEIGHBOUR)
    neighbour, _ = bench.runtime.address(NEIGHBOUR, 80)
    own = ContainerOptions(dns=(own_server,), dns_search=("corp.test",))
    # The first question comes as the container starts, before its address has been observed.
    lookups = "for name in wiki.corp.test. db. n.; do nslookup -type=a $name; done; echo end"
    bench.run(f"{lookups}; exec sleep 600", CLIENT, container=own)
    bench.printed("end", CLIENT)
    assert addresses(bench.log(CLIENT)) == [FROM_OWN_SERVER, "192.0.2.7", neighbour]
    assert "search corp.test" in bench.shell("cat /etc/resolv.conf", CLIENT)

    lookup = "nslookup -type=a wiki.corp.test."
    assert addresses(bench.output_of(lookup, PLAIN)) == [FROM_HOSTS_RESOLVER]
    bench.new_runtime().observe()  # as after the agent's restart
    assert addresses(bench.shell(lookup, CLIENT)) == [FROM_OWN_SERVER]
