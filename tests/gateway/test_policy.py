"""The gateway's pure decisions, where a running cluster would be slow to reach the case."""

from random import Random

import pytest
from msgspec.structs import replace

from serviced_sched.agent.gateway import reports
from serviced_sched.agent.gateway.network_scope import NetworkTables, out_of_scope
from serviced_sched.agent.network.local_containers import local_containers
from serviced_sched.agent.network.view import build_view
from serviced_sched.model.assignment import UNPROVEN_REVISION, Assignment, HostAssignments
from serviced_sched.model.identity import HostIdentity
from serviced_sched.model.mounts import anonymous_volume, volume_id
from serviced_sched.model.report import UP_AND_READY, AssignmentReport, HostReport
from serviced_sched.model.storage import StorageReport, VolumeRecord
from serviced_sched.model.task import Task
from serviced_sched.planning.planner import plan
from serviced_sched.store import records
from tests.support.builders import cluster, networked_host, service
from tests.support.network_records import network_records, report_network
from tests.support.simulation import Simulation


def test_a_host_may_read_exactly_the_network_records_that_its_view_needs(tmp_path, monkeypatch):
    report_network(monkeypatch)
    port = {"target": 80, "published": 80, "mode": "ingress"}
    sim = Simulation(tmp_path, map(networked_host, "abcde"))
    sim.apply({"name": "web", "host": "a", "ports": [port]}, {"name": "db", "host": "b"}, app="x")
    sim.apply({"name": "db", "host": "c"}, {"name": "job", "host": "d"}, app="y")
    sim.run()
    stored = {key: value for key, (value, _) in network_records(sim).items()}
    assert stored["ingress/ports"].ports
    with sim.cache.current() as cache:
        kinds = records.NETWORKS, records.ENDPOINTS, records.INGRESS
        tables = NetworkTables(
            cache.table(records.ASSIGNMENTS), cache.tasks, *map(cache.table, kinds)
        )
    for name, host in sim.hosts.items():
        document = tables.documents.get(name, HostAssignments())
        needed = build_view(host, local_containers(document, tables.tasks, {}), stored).keys
        withheld = out_of_scope(HostIdentity(name, "", "worker"), stored, tables)
        assert withheld == stored.keys() - needed
        assert withheld
    sim.database.close()


def test_reported_volumes_cannot_outgrow_the_hosts_document():
    def image_volume(target):
        volume = volume_id("x.db", 0, anonymous_volume("db", target))
        return VolumeRecord(volume, (("x.db", 0),), target, from_image=True)

    def kept(document):
        report = reports.with_own_volumes(
            HostReport(storage=StorageReport(used)), document, {"r": Task()}
        )
        return report.storage.used

    draw = Random(0)
    earlier, used = ((image_volume(f"/{draw.randbytes(250_000).hex()}"),) for _ in range(2))
    document = HostAssignments(assignments=(Assignment("x.db", 0, "a", 1, "r"),))
    assert kept(document) == used
    assert kept(replace(document, volumes=earlier)) == ()


@pytest.mark.parametrize("index", [0, 1], ids=["a lower slot", "the same slot"])
def test_an_unproven_container_displaces_no_instance_however_ready_it_claims_to_be(index):
    snapshot = cluster("ab", [service("db")], {"db": [None, "b"]})
    snapshot.reports["b"] = HostReport({1: AssignmentReport(phase="running")})
    unproven = Assignment("default.db", index, "a", 1, UNPROVEN_REVISION, claims=None)
    snapshot.host_assignments["a"] = HostAssignments(1, 2, (unproven,))
    snapshot.reports["a"] = HostReport({1: UP_AND_READY})
    assert [(each.kind, each.host) for each in plan(snapshot, 0).actions] == [("stop", "a")]
