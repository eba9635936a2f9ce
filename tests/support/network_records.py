"""Simulated workers that have no network daemon, and the leader's records for them."""

from msgspec.structs import replace

from serviced_sched.agent.worker.session import WorkerSession
from serviced_sched.store import layout, records


def report_network(monkeypatch):
    """Makes workers report every address as set up. Returns a table for their NetworkReports."""
    reports, publish = {}, WorkerSession.publish

    def with_network(link, host, report, **options):
        addresses = link.document.addresses()
        assignments = {
            serial: replace(own, on_network=True, endpoints=_forwarded(link, serial, own))
            for serial, own in report.assignments.items()
            if serial in addresses and own.container
        }
        report = replace(
            report, assignments=report.assignments | assignments, network=reports.get(host.name)
        )
        return publish(link, host, report, **options)

    monkeypatch.setattr(WorkerSession, "publish", with_network)
    return reports


def _forwarded(link, serial, report):
    """Returns the endpoints of the ingress ports, marked as the Docker runtime marks them."""
    tasks = [link.tasks.get(c.revision) for c in link.document.assignments if c.serial == serial]
    ports = {(p.published, p.protocol) for t in tasks if t for p in t.ports if p.ingress}
    return tuple(
        replace(endpoint, ingress=True)
        for endpoint in report.endpoints
        if (endpoint.published, endpoint.protocol) in ports
    )


def network_records(sim):
    """Returns each network record's value and version by key, decoded as a worker does."""
    feed = sim.store.feed(lambda: None, folders=layout.NETWORK_FOLDERS)
    stored = feed.poll()
    feed.close()
    return {
        key: (layout.decode_checked(key, record.data, records.kind_of(key)), record.version)
        for key, record in stored.items()
        if record
    }
