"""The queries about the cluster as a whole: its status, its events and its snapshot."""

from msgspec import Struct

from serviced_sched import __version__
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model import api
from serviced_sched.model.artifacts import Artifact
from serviced_sched.model.cluster import Member
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.operations.builds.artifacts import services_with_lost_artifacts
from serviced_sched.operations.jobs import queue_status
from serviced_sched.operations.listings.rows import event_row
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.store import event_log
from serviced_sched.store.records import ARTIFACTS


class EventsRequest(Struct, frozen=True):
    after: str = "0.0"  # the cursor of an earlier answer


@query("viewer", per_app=True)
def status(cluster: ClusterView, _request: None) -> api.Status:
    snapshot, apps = cluster.snapshot, cluster.token.apps
    leader, members, corrupt = None, dict[str, Member](), dict[str, str]()
    ensemble, artifacts = None, list[Artifact]()
    if cluster.has_store:
        with cluster.cache.current(fresh=False) as cache:
            leader = cache.leader.name if cache.leader else None
            members, corrupt = dict(sorted(cache.agents.items())), dict(cache.corrupt)
            ensemble, artifacts = cache.ensemble, list(cache.table(ARTIFACTS).values())
    lost = sorted(
        (s.app, s.name) for s in services_with_lost_artifacts(snapshot, artifacts, members)
    )
    return {
        "leader": leader,
        "cluster": cluster.agent.cluster_id(),
        "store": cluster.agent.store_name,
        "agent": cluster.agent.name,
        "version": __version__,
        "format": snapshot.format,
        "to_upgrade": hosts_to_upgrade(snapshot, members),
        "agents": [
            {"name": name, "roles": list(each.roles), "url": each.url, "version": each.version}
            for name, each in members.items()
        ],
        "corrupt": {} if apps else corrupt,
        "lost_images": [{"app": app, "service": name} for app, name in lost],
        "zookeeper": _zookeeper_status(ensemble) if ensemble else None,
        **queue_status(snapshot, apps),
        **cluster.views.counts(apps),
    }


def _zookeeper_status(ensemble: Ensemble) -> api.ZooKeeperStatus:
    return {
        "survives": ensemble.failures_survived,
        "members": [
            {"host": m.host, "server": m.server, "votes": m.id in ensemble.voters, "up": m.is_up}
            for m in ensemble.members
        ],
    }


@query("viewer")
def export_snapshot(cluster: ClusterView, _request: None) -> api.DefinitionDocument:
    return snapshot_document(cluster.snapshot, cluster.now)


@query("viewer", per_app=True)
def list_events(cluster: ClusterView, request: EventsRequest) -> api.Events:
    with cluster.cache.current() as cache:
        pages = dict(cache.event_pages)
    events = [
        event
        for source, seen in zip(event_log.SOURCES, map(int, request.after.split(".")), strict=True)
        for page in event_log.pages_of(pages, source)
        for event in page.events[max(0, seen - page.first) :]
    ]
    return {
        "cursor": ".".join(str(event_log.last_page(pages, s).end) for s in event_log.SOURCES),
        "events": [event_row(event) for event in sorted(events, key=lambda event: event.time)],
    }
