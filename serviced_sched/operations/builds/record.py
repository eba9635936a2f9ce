"""Storing a build with a service's version as it is applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from serviced_sched.model.builds import Names, digest_of, has_digest
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import revision_of


@dataclass(frozen=True)
class FoundBuilds:
    """The builds that were found for the tags of some definitions."""

    builds: Mapping[str, Names] = field(default_factory=dict)  # by the service's key
    warnings: Sequence[str] = ()


NO_BUILDS_FOUND = FoundBuilds()


def has_tag(service: Service) -> bool:
    """Whether its image's name may come to mean another build."""
    return bool(service.task.image) and not has_digest(service.task.image)


def last_build(snapshot: Snapshot, service: Service) -> str:
    """The build that the stored service last had under this definition's image name."""
    kept = reversed(_kept_versions(snapshot, service))
    return next((v.build for v in kept if v.build and v.task.image == service.task.image), "")


def with_build(snapshot: Snapshot, service: Service, found: Names = ()) -> Service:
    """A file's service, with the build that was found for its tag, or else with its last one."""
    if not has_tag(service) or not (found or service.key in snapshot.services):
        return service
    last, kept = last_build(snapshot, service), _kept_versions(snapshot, service)
    build = found[0] if found and digest_of(last) not in map(digest_of, found) else last
    for old in kept[-1:]:
        if old.build in (build, "") and replace(old.task, image_build="") == service.task:
            return replace(
                service, task=old.task, revision=old.revision, reported_build=old.reported_build
            )
    if not build:
        return service
    # An agent of format 1 cannot read a task with a build. That is avoided where possible.
    is_new_revision = all(v.revision != service.revision or v.build in (build, "") for v in kept)
    if snapshot.format == 1 and is_new_revision:
        return replace(service, reported_build=build)
    task = replace(service.task, image_build=build)
    return replace(service, task=task, revision=revision_of(task))


def unknown_build_warnings(restored: Service) -> list[str]:
    """A warning for a rollback to a version that the previous release stored, or that never ran."""
    if restored.build or not has_tag(restored):
        return []
    image = restored.task.image
    return [f"that version of {restored.key} has no recorded build, so it runs the present {image}"]


def _kept_versions(snapshot: Snapshot, service: Service) -> list[Service]:
    old = snapshot.services.get(service.key)
    return snapshot.versions(old) if old and old.state != "removed" else []
