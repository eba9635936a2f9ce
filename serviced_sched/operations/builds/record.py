"""Records the build in a service's version when the service is applied."""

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
    """Returns whether the image is named by a tag, which may later point to another build."""
    return bool(service.task.image) and not has_digest(service.task.image)


def last_build(snapshot: Snapshot, service: Service) -> str:
    """Returns the build that the stored service last had with this definition's image name."""
    versions = reversed(_stored_versions(snapshot, service))
    return next((v.build for v in versions if v.build and v.task.image == service.task.image), "")


def with_build(snapshot: Snapshot, service: Service, found: Names = ()) -> Service:
    """Returns the service with the build that was found for its tag, or else its last build."""
    if not has_tag(service) or not (found or service.key in snapshot.services):
        return service
    last, versions = last_build(snapshot, service), _stored_versions(snapshot, service)
    build = found[0] if found and digest_of(last) not in map(digest_of, found) else last
    for old in versions[-1:]:
        if old.build in (build, "") and replace(old.task, image_build="") == service.task:
            return replace(
                service, task=old.task, revision=old.revision, reported_build=old.reported_build
            )
    if not build:
        return service
    # An agent of format 1 cannot read a task with a build, so it stays outside the task if it can.
    is_new_revision = all(
        v.revision != service.revision or v.build in (build, "") for v in versions
    )
    if snapshot.format == 1 and is_new_revision:
        return replace(service, reported_build=build)
    task = replace(service.task, image_build=build)
    return replace(service, task=task, revision=revision_of(task))


def unknown_build_warnings(restored: Service) -> list[str]:
    """Warns about a rollback to a version that has no recorded build.

    Either the previous release stored that version, or it never ran.
    """
    if restored.build or not has_tag(restored):
        return []
    image = restored.task.image
    return [f"that version of {restored.key} has no recorded build, so it runs the present {image}"]


def _stored_versions(snapshot: Snapshot, service: Service) -> list[Service]:
    old = snapshot.services.get(service.key)
    return snapshot.versions(old) if old and old.state != "removed" else []
