"""Checks that the hosts can still get the images and files that a rollback needs."""

from collections.abc import Sequence

from serviced_sched.model.artifacts import ArtifactRef, artifacts_of
from serviced_sched.model.errors import Blocked
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list
from serviced_sched.operations.builds.artifacts import spare_hosts
from serviced_sched.operations.builds.finder import MAX_HOSTS_ASKED
from serviced_sched.operations.edits import Edit
from serviced_sched.operations.operation import ClusterView


def check_restorable(cluster: ClusterView, edits: Sequence[Edit]) -> list[str]:
    """Raises Blocked if working containers would be stopped for ones that cannot start.

    Returns a warning for each service that can start only on the hosts that it has now. This asks
    other hosts, so it belongs in a slow command.
    """
    if not cluster.token.sees_values:  # A viewer's snapshot has no digests of files.
        return []
    restored = [e.after for e in edits if isinstance(e.after, Service) and _starts_containers(e)]
    lost = set(cluster.agent.find_lost_artifacts(restored))
    problems, warnings = [], []
    for service in restored:
        for ref in filter(lost.__contains__, artifacts_of(service.app, service.task)):
            needs = f"that version of {service.key} needs {ref}"
            if problem := _describe_loss(cluster, service, ref):
                problems.append(f"{needs}, {problem}")
            elif not cluster.agent.is_one_machine:  # There the image is never sent.
                warnings.append(f"{needs}, which the cluster has lost; no other host can start it")
    if problems:
        advice = "Nothing was changed. Check out that version's source, and `apply` it."
        raise Blocked("\n".join([*problems, advice]))
    return warnings


def _starts_containers(edit: Edit) -> bool:
    old, new = edit.before, edit.after
    if not isinstance(new, Service) or new.state in ("stopped", "removed"):
        return False
    return not isinstance(old, Service) or old.state == "removed" or old.revision != new.revision


def _describe_loss(cluster: ClusterView, service: Service, ref: ArtifactRef) -> str:
    """Returns "" if the service's hosts still have the image in their Docker."""
    hosts = _likely_hosts(cluster.snapshot, service) if ref.kind == "image" else []
    having = cluster.agent.find_hosts_with_image(service.task.exact_image, hosts) if hosts else []
    if not having:
        return "which is on no live host"
    if lacking := sorted(set(hosts).difference(having)):
        return f"which the cluster has lost, and which is not on {format_list(lacking)}"
    return ""


def _likely_hosts(snapshot: Snapshot, service: Service) -> list[str]:
    """Returns the hosts of the service's instances or, if it has none, some that it may use."""
    running = [
        host
        for host, document in snapshot.host_assignments.items()
        if any(each.service == service.key for each in document.assignments)
    ]
    hosts = running or spare_hosts(snapshot, [service])[:MAX_HOSTS_ASKED]
    return [host for host in hosts if host in snapshot.hosts and snapshot.hosts[host].reachable]
