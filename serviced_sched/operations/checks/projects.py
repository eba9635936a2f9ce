"""Stops a Compose project that is named after its folder from replacing another project's app."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import Blocked
from serviced_sched.model.project import MAX_MARKS, Project
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot


def resolve_projects(
    snapshot: Snapshot, definitions: Definitions, changed_apps: Collection[str] | None = None
) -> dict[str, Project]:
    """Returns the project to record for each app. Raises Blocked if another project owns an app.

    One case is allowed: the app is not in `changed_apps`, and one of the two folders is outside
    Git. That folder may be a copy of the same files.
    """
    if not definitions.projects:
        return {}
    stored: dict[str, list[Service]] = defaultdict(list)
    for service in snapshot.services.values():
        if service.app in definitions.projects:
            stored[service.app].append(service)
    recorded = {}
    for app, project in definitions.projects.items():
        owner = _owner_of_services(stored[app]) if stored[app] else _owner_of_data(snapshot, app)
        if project.named_by_folder and not _is_same_project(
            project, owner, stored[app], definitions
        ):
            is_harmless = changed_apps is not None and app not in changed_apps
            if not is_harmless or (owner and owner.is_in_git and project.is_in_git):
                raise Blocked(_format_conflict(app, owner))
        marks = dict.fromkeys((*project.marks, *(owner.marks if owner else ())))
        recorded[app] = Project(project.folder, tuple(marks)[:MAX_MARKS])
    # Nothing is recorded during an upgrade, because older agents would drop the field.
    return recorded if snapshot.format >= FORMAT_VERSION else {}


def _owner_of_services(services: Sequence[Service]) -> Project | None:
    newest_first = sorted(services, key=lambda service: -service.applied)
    return _merge_projects([service.project for service in newest_first if service.project])


def _owner_of_data(snapshot: Snapshot, app: str) -> Project | None:
    """Returns the project that an app's volumes record. They remain after its services are gone."""
    records = (
        record for document in snapshot.host_assignments.values() for record in document.volumes
    )
    return _merge_projects([r.project for r in records if r.project and r.id.app == app])


def _merge_projects(projects: Sequence[Project]) -> Project | None:
    if not projects:
        return None
    marks = dict.fromkeys(mark for project in projects for mark in project.marks)
    return Project(projects[0].folder, tuple(marks))


def _is_same_project(
    project: Project, owner: Project | None, stored: Sequence[Service], definitions: Definitions
) -> bool:
    if owner:
        return not set(project.marks).isdisjoint(owner.marks)
    # The app is new, or came from a definition file, a snapshot or an earlier release.
    images = {service.key: _image_name(service) for service in stored}
    return not images or any(_has_stored_image(service, images) for service in definitions.services)


def _has_stored_image(service: Service, images: Mapping[str, str]) -> bool:
    return images.get(service.key) == _image_name(service)


def _image_name(service: Service) -> str:
    """Returns the image's name without its registry, tag and digest."""
    return service.task.image.partition("@")[0].rpartition("/")[2].partition(":")[0]


def _format_conflict(app: str, owner: Project | None) -> str:
    origin = f"was applied from {owner.folder}" if owner else "exists with other services"
    return (
        f"app {app} {origin}, and this project only has a folder of the same name, so nothing was "
        "changed. If it is another project, give it its own `name:` in the Compose file. "
        f"If it is the same one, add `name: {app}` or pass `--app {app}`"
    )
