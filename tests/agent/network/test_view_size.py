"""The size of a host's network view depends on what it runs, not on the size of the cluster.

The test feeds the real planner's and leader's records to the functions that build a worker's view
and rules. Only the store and the workers' reports are simulated.
"""

from typing import NamedTuple

import pytest
from msgspec.structs import replace

from serviced_sched.agent.leader.network_records import NetworkRecords
from serviced_sched.agent.network.local_containers import local_containers
from serviced_sched.agent.network.view import build_view
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.task import Port, Task, revision_of
from serviced_sched.planning.planner import Planner
from serviced_sched.runtime.network.routing import routes_by_peer, targets_of
from serviced_sched.runtime.network.ruleset import build_ruleset
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.records import HOSTS, SERVICES
from tests.support.builders import G, cluster, networked_host, service

HOSTS_OF_AN_APP, APPS_ON_A_HOST, WEB_INSTANCES = 5, 5, 5
PROXY = Task(image="proxy", ports=(Port(80, 80, ingress=True),))
SIZES = [40, pytest.param(5000, marks=pytest.mark.full)]


class ViewSize(NamedTuple):
    records: int
    peers: int
    routes: int
    rules: int
    elements: int  # of its sets and maps, apart from the one that lists the range's pages in use


class Cluster:
    """Each app has a db and a web service on five neighbouring hosts. h0 and h1 run a proxy."""

    def __init__(self, size):
        self.names = [f"h{number}" for number in range(size)]
        services = [service("proxy", 2, PROXY, app="edge", **_spread(self.names[:2]))]
        for first in range(size):
            near = [self.names[(first + step) % size] for step in range(HOSTS_OF_AN_APP)]
            services.append(service("web", WEB_INSTANCES, app=f"app{first}", **_spread(near)))
            services.append(service("db", app=f"app{first}", host=near[0]))
        hosts = [networked_host(name, memory=64 * G) for name in self.names]
        self.planner = Planner(cluster(hosts, services))
        self.cache = StoreCache(None, lambda: 0.0, lambda: None)
        self.network, self.records = NetworkRecords(self.cache, ()), {}
        self.settle()

    def settle(self):
        """Returns the keys that were written."""
        written, snapshot = set(), self.planner.state.snapshot
        for _ in range(100):
            step = self.planner.step(0)
            self.network.notice_plan(step)
            changes = self.network.take_writes(self.planner.state.ledger, 0)
            self.records |= changes
            written.update(changes)
            for name, document in step.documents.items():
                reports = {
                    each.serial: replace(SETTLED[each.goal], on_network=True)
                    for each in document.assignments
                }
                before = snapshot.reports.get(name, HostReport())
                self.planner.set_report(name, HostReport(reports))
                self.network.notice_report(name, before, HostReport(reports))
            if not (step.documents or step.progress or changes):
                return written
        raise AssertionError("it does not settle")

    def change(self, key, **fields):
        if "task" in fields:
            fields["revision"] = revision_of(fields["task"])
        changed = replace(self.planner.state.snapshot.services[key], **fields)
        self.planner.set_service(key, changed)
        self.network.notice(Changes({SERVICES: {key: changed}}), self.cache)
        return self.settle()

    def lose(self, name):
        host = self.planner.state.snapshot.hosts[name]
        dead = replace(host, unreachable_since=-999, ruling="dead")
        self.planner.set_hosts([dead])
        self.network.notice(Changes({HOSTS: {name: dead}}), self.cache)
        return self.settle()

    def selection(self, name):
        snapshot = self.planner.state.snapshot
        containers = local_containers(snapshot.host_assignments[name], {}, {})
        return build_view(snapshot.hosts[name], containers, self.records)

    def table(self, name):
        view = self.selection(name).view
        return build_ruleset(view, NetworkSettings(), targets_of(view))

    def view_size(self, name):
        (view, keys), table = self.selection(name), self.table(name)
        routes = routes_by_peer(view)
        return ViewSize(
            len(keys),
            len(routes),
            sum(map(len, routes.values())),
            sum(len(chain.rules) for chain in table.chains.values()),
            sum(len(each.values) for name, each in table.sets.items() if name != "cluster"),
        )

    def hosts_watching(self, keys):
        return [name for name in self.names if not self.selection(name).keys.isdisjoint(keys)]


def _spread(hosts):
    return {"hosts": tuple(hosts), "strategy": "require-separate"}


@pytest.fixture(scope="module", params=SIZES)
def large(request):
    return Cluster(request.param)


def test_a_view_has_the_same_size_in_a_large_cluster_as_in_a_small_one(large):
    size = large.view_size("h10")
    assert size == Cluster(20).view_size("h10")
    neighbours, proxies = 2 * (HOSTS_OF_AN_APP - 1), 2
    assert size.peers == neighbours + proxies
    # Its apps' networks and services, the ingress ports with their service, its peers and itself.
    assert size.records == 3 * APPS_ON_A_HOST + 2 + size.peers + 1
    # The other subnets of its apps, the proxies' subnets, and each peer's tunnel address.
    assert size.routes == APPS_ON_A_HOST * (HOSTS_OF_AN_APP - 1) + proxies + size.peers


def test_only_a_host_that_runs_an_ingress_target_has_every_peer(large):
    assert large.view_size("h0").peers == len(large.names) - 1
    assert large.hosts_watching({"ingress/hosts"}) == ["h0", "h1"]


def test_a_change_of_an_app_reaches_only_the_hosts_that_run_it(large):
    before = large.table("h10")
    keys = {"endpoints/app20.web", "endpoints/app20.db", "networks/app20.default"}
    assert large.hosts_watching(keys) == [f"h{number}" for number in range(20, 25)]
    written = large.change("app20.web", task=Task(image="web:2"))
    written |= large.change("app20.web", instances=4)
    written |= large.change("app20.db", state="stopped")
    assert written == keys
    assert large.table("h10") == before


def test_a_lost_host_changes_the_views_of_only_its_neighbours_and_the_ingress_targets():
    simulated = Cluster(40)
    before = simulated.table("h10")
    written = simulated.lose("h30")
    assert simulated.hosts_watching(written) == [
        "h0",
        "h1",
        *(f"h{number}" for number in range(26, 35)),
    ]
    assert simulated.table("h10") == before
