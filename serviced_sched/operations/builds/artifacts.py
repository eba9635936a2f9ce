"""Decides which hosts keep an artifact, which may read it, and what is no longer needed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.access import covers
from serviced_sched.model.artifacts import COPIES, Artifact, ArtifactRef, Blob, artifacts_of
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Host
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot

Users = dict[ArtifactRef, list[Service]]  # the versions of services that refer to each artifact


class SecuredArtifacts(NamedTuple):
    """The artifacts of some definitions, once they are on enough hosts."""

    records: Sequence[Artifact] = ()
    warnings: Sequence[str] = ()


def users_of(services: Iterable[Service]) -> Users:
    users: Users = defaultdict(list)
    for service in services:
        for ref in artifacts_of(service.app, service.task):
            users[ref].append(service)
    return dict(users)


def kept_versions(snapshot: Snapshot) -> list[Service]:
    """Returns each definition that runs, or that a rollback of a service or an app may restore."""
    of_apps = (
        replace(each, task=task)
        for history in snapshot.applies.values()
        for each in history.earlier_versions()
        if (task := snapshot.tasks.get(each.revision))
    )
    return [*snapshot.services.values(), *snapshot.history.values(), *of_apps]


def live_schedulers(agents: Mapping[str, Member]) -> list[str]:
    return sorted(name for name, each in agents.items() if "scheduler" in each.roles)


def may_use_host(snapshot: Snapshot, service: Service, host: Host) -> bool:
    """Returns whether the service's pool, pins and grant allow the host, whatever room it has."""
    grant = snapshot.grant(service.app)
    return (
        host.pool == service.pool
        and service.host in ("", host.name)
        and (not service.hosts or host.name in service.hosts)
        and service.task.runtime in host.runtimes
        and not host.is_dead
        and (not grant or (covers(grant.pools, host.pool) and covers(grant.hosts, host.name)))
    )


def spare_hosts(snapshot: Snapshot, services: Sequence[Service]) -> list[str]:
    """Returns the hosts that may keep a copy for these services, if schedulers are too few.

    The order depends only on the app. So its next image goes to the host that has the last one's
    layers, while different apps' images spread over the hosts.
    """
    scopes = {(s.pool, s.host, s.hosts, s.task.runtime): s for s in services}.values()
    hosts = (
        name
        for name, host in snapshot.hosts.items()
        if any(may_use_host(snapshot, service, host) for service in scopes)
    )
    return sorted(hosts, key=lambda host: sha256(f"{services[0].app} {host}".encode()).digest())


def choose_holders(
    schedulers: Collection[str], complete: Sequence[str], silent: Sequence[str]
) -> tuple[str, ...]:
    """Returns the hosts that are to go on keeping an artifact.

    `complete` are the hosts that have all of it, with the preferred ones first. `silent` had it,
    but do not answer now. Every scheduler keeps its copy, and others only make up the number.
    """
    holders = [host for host in complete if host in schedulers]
    others = [host for host in (*complete, *silent) if host not in holders]
    return tuple(sorted(holders + others[: max(0, COPIES - len(holders))]))


def services_with_lost_artifacts(
    snapshot: Snapshot, artifacts: Iterable[Artifact], live: Collection[str]
) -> list[Service]:
    """Returns the services whose present version needs an artifact that no live host keeps."""
    lost = {each.ref for each in artifacts if not any(host in live for host in each.hosts)}
    services = (s for s in snapshot.services.values() if s.state != "removed" and not s.run)
    return [s for s in services if lost.intersection(artifacts_of(s.app, s.task))] if lost else []


def apps_kept_only_by(host: str, artifacts: Iterable[Artifact], live: Collection[str]) -> list[str]:
    """Returns the apps with an artifact that this host has, and that no other live host has."""
    held = (each for each in artifacts if host in each.hosts)
    return sorted({each.app for each in held if not any(h in live for h in {*each.hosts} - {host})})


def assigned_artifacts(snapshot: Snapshot, host: str) -> set[ArtifactRef]:
    """Returns all that a worker may fetch."""
    document = snapshot.host_assignments.get(host)
    return {
        ref
        for assignment in (document.assignments if document else ())
        if (task := snapshot.tasks.get(assignment.revision))
        for ref in artifacts_of(split_key(assignment.service)[0], task)
    }


def unused_artifacts(snapshot: Snapshot, artifacts: Iterable[Artifact]) -> list[Artifact]:
    """Returns the artifacts that no task refers to.

    A task is stored for as long as a kept version, a job or an assignment has it.
    """
    used = {ref[1:] for task in snapshot.tasks.values() for ref in artifacts_of("", task)}
    return [artifact for artifact in artifacts if artifact.ref[1:] not in used]


def unwanted_blobs(
    snapshot: Snapshot,
    artifacts: Mapping[str, Artifact],
    used: Iterable[ArtifactRef],
    host: str,
    agents: Mapping[str, Member],
    blobs: Iterable[Blob],
) -> list[Blob]:
    """Returns those of a host's blobs that it may delete. `artifacts` are by their names."""
    is_scheduler = "scheduler" in agents[host].roles
    kept = (
        each
        for each in artifacts.values()
        # A host that has just returned may have the last copy, which the leader has yet to find.
        if is_scheduler or host in each.hosts or len(agents.keys() & each.hosts) < COPIES
    )
    wanted = {blob for artifact in kept for blob in artifact.blobs}
    wanted.update(ref.blob for ref in assigned_artifacts(snapshot, host) if ref.kind == "files")
    # Until the leader has written such a record again, nothing says which blobs belong to it.
    unknown_apps = {ref.app for ref in used if ref.name not in artifacts}
    return [blob for blob in blobs if blob not in wanted and blob.app not in unknown_apps]


def needed_images(snapshot: Snapshot, images: Mapping[str, Collection[str]]) -> list[str]:
    """Returns the ids of a worker's images that a kept version runs, given each one's names."""
    # A version whose task names only a tag needs its recorded build, and not all that had the tag.
    builds = {(s.revision, s.reported_build) for s in kept_versions(snapshot)}
    settled = {r for r, build in builds if build} - {r for r, build in builds if not build}
    needed = {build for _, build in builds}
    needed.update(
        t.exact_image for revision, t in snapshot.tasks.items() if revision not in settled
    )
    return [image_id for image_id, names in images.items() if not needed.isdisjoint(names)]
