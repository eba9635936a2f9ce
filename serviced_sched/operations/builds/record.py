"""Records the build in a service's version when the service is applied."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from serviced_sched.model.builds import (
    Names,
    digest_of,
    has_digest,
    is_build_of,
    is_built,
    is_built_by,
)
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Problem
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


def services_to_look_up(definitions: Definitions) -> list[Service]:
    named = definitions.builds.keys() | definitions.kept_builds
    return [each for each in definitions.services if has_tag(each) and each.key not in named]


def may_run(service: Service, build: str) -> bool:
    """Returns whether a caller may name this build: one of the service's image, or of its app."""
    is_own = is_build_of(service.task.image, build) or is_built_by(service.app, build)
    return is_own and has_tag(service)


def with_named_builds(definitions: Definitions, builds: Mapping[str, str]) -> Definitions:
    """Adds the builds that a caller has named, by service key. "" keeps the recorded build."""
    services = {service.key: service for service in definitions.services}
    for key, build in builds.items():
        if key not in services:
            raise BadInput(
                Problem("has a key that is not the APP.NAME of a service here", "builds")
            )
        if build and not may_run(services[key], build):
            raise BadInput(Problem(f"{key} has a build of another image or app", "builds"))
    return dataclasses.replace(
        definitions,
        builds={key: (build,) for key, build in builds.items() if build},
        kept_builds=frozenset(key for key, build in builds.items() if not build),
    )


def with_found_builds(definitions: Definitions, found: FoundBuilds) -> Definitions:
    if not found.builds:
        return definitions
    return dataclasses.replace(definitions, builds={**found.builds, **definitions.builds})


def check_built_once(snapshot: Snapshot, definitions: Definitions) -> None:
    """Refuses to keep a build that does not exist, since a worker would then pull the name."""
    for service in definitions.services:
        is_kept = service.key in definitions.kept_builds and has_tag(service)
        if is_kept and not last_build(snapshot, service):
            message = f"{service.task.image} has not been built for this service yet; build it"
            raise BadInput(Problem(message, service.key, service.key))


def last_build(snapshot: Snapshot, service: Service) -> str:
    """Returns the build that the stored service last had with this definition's image name."""
    versions = reversed(_stored_versions(snapshot, service))
    return next((v.build for v in versions if v.build and v.task.image == service.task.image), "")


def with_build(snapshot: Snapshot, service: Service, found: Names = ()) -> Service:
    """Returns the service with the build that was found for its tag, or else its last build."""
    if not has_tag(service) or not (found or service.key in snapshot.services):
        return service
    if found and is_built(found[0]):  # It replaces a host's image even if the two are the same.
        return _pinned(service, found[0])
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
    return _pinned(service, build)


def _pinned(service: Service, build: str) -> Service:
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
