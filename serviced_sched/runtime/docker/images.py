"""Getting a task's image onto the host, and finding out which build an image is."""

import re

from docker import APIClient
from docker.auth import resolve_repository_name
from docker.errors import APIError, NotFound

from serviced_sched.model.builds import Names, digest_of, has_digest, repository_of, short_digest
from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.credentials import login_for
from serviced_sched.runtime.docker.engine import explanation, failure
from serviced_sched.runtime.interface import RuntimeFailure

_REFUSED = re.compile(r"unauthorized|no basic auth|authentication required", re.IGNORECASE)
# Looser than Docker's grammar. The SDK puts it in a URL's path, where .. leads to another route.
_STEP = r"[A-Za-z0-9\[][A-Za-z0-9_.:@+\[\]-]*"
_REFERENCE = re.compile(f"{_STEP}(/{_STEP})*")


def fetch_image(api: APIClient, task: Task) -> Names:
    """Returns the names of the build that the task will run."""
    names = local_names(api, task.exact_image, task.image)
    is_exact = bool(task.image_build) or has_digest(task.image)
    is_wanted = is_exact or task.pull_policy != "always"
    if names and is_wanted and (task.pull_policy == "never" or _is_for_platform(api, task)):
        return names
    if task.pull_policy == "never":
        raise missing_image(task)
    try:
        if task.image_build:
            _pull_build(api, task)
        else:
            _pull(api, task.image, task.container.platform)
    except RuntimeFailure:
        if not names:  # otherwise a registry that is down would block a repair
            raise
    if names := local_names(api, task.exact_image, task.image):
        return names
    raise missing_image(task)


def missing_image(task: Task) -> RuntimeFailure:
    if task.image_build:
        return RuntimeFailure(
            f"this version runs build {short_digest(task.image_build)} of {task.image}, which is "
            "not on this host; load that build here, or apply again to use the present one"
        )
    message = f"image {task.image} is not on this host"
    if task.pull_policy == "never":
        message += " and pull_policy is never; load or build it here, or change pull_policy"
    return RuntimeFailure(message)


def local_names(api: APIClient, reference: str, image: str) -> Names:
    """The names of what `reference` is on this host, as a build of `image`; empty if absent."""
    _check(reference)
    try:
        found = api.inspect_image(reference)  # type: ignore[no-untyped-call, unused-ignore]
    except NotFound:
        return ()
    repository, image_id = repository_of(image), found["Id"]
    pulled = [
        f"{repository}@{digest_of(name)}"
        for name in sorted(found.get("RepoDigests") or ())
        if _full_name(name) == _full_name(image)
    ]
    # The containerd image store lists the id as a digest even for an image that was built here.
    if any(digest_of(name) == image_id for name in pulled):
        return image_id, *pulled
    return *pulled, image_id


def registry_build(api: APIClient, image: str) -> str:
    """What the registry has under this name now. Nothing is pulled."""
    _check(image)
    found = api.inspect_distribution(image, auth_config=login_for(image))  # type: ignore[no-untyped-call, unused-ignore]
    return f"{repository_of(image)}@{found['Descriptor']['digest']}"


def _pull_build(api: APIClient, task: Task) -> None:
    tagged = local_names(api, task.image, task.image)
    if has_digest(task.image_build):
        _pull(api, task.image_build, task.container.platform)
        # The tag moves as with `docker pull`, but not away from an image that was built here.
        if not tagged or any(map(has_digest, tagged)):
            repository = repository_of(task.image)
            api.tag(task.image_build, repository, task.image[len(repository) + 1 :] or "latest")
    elif not tagged or any(map(has_digest, tagged)):
        _pull_by_id(api, task, may_move_tag=not tagged or has_digest(tagged[0]))


def _pull_by_id(api: APIClient, task: Task, *, may_move_tag: bool) -> None:
    """A build that only hosts had may have been pushed since."""
    platform = task.container.platform
    # In the containerd image store an id is a digest too.
    as_digest = f"{repository_of(task.image)}@{task.image_build}"
    if not _pull_error(api, as_digest, platform) or not may_move_tag:
        return
    was_tagged = local_names(api, task.image, task.image)
    if _pull_error(api, task.image, platform) or was_tagged:
        return
    if not local_names(api, task.image_build, task.image):
        api.remove_image(task.image)  # or the next `apply` would find this other build here


def _is_for_platform(api: APIClient, task: Task) -> bool:
    """One name can stand for an image of each platform, and the host may have another one's."""
    if not task.container.platform:
        return True
    found = api.inspect_image(task.exact_image)  # type: ignore[no-untyped-call, unused-ignore]
    own = (found.get(key) for key in ("Os", "Architecture", "Variant"))
    asked = task.container.platform.lower().split("/")
    return all(has in (None, "", wanted) for has, wanted in zip(own, asked, strict=False))


def _pull(api: APIClient, image: str, platform: str) -> None:
    if reason := _pull_error(api, image, platform):
        registry, _ = resolve_repository_name(image)
        login = f"run `docker login {registry}` on this host as the agent's user"
        raise failure(f"pull {_shown(image)}", reason, login if _REFUSED.search(reason) else "")


def _pull_error(api: APIClient, image: str, platform: str) -> str | None:
    """Once the download has begun, errors come inside the stream."""
    try:
        events = api.pull(
            image, stream=True, decode=True, auth_config=login_for(image), platform=platform or None
        )
        for event in events:
            if problem := event.get("errorDetail", {}).get("message") or event.get("error"):
                return str(problem)
    except APIError as error:
        return explanation(error)
    return None


def _shown(image: str) -> str:
    """A report's message is short, and a whole digest would crowd out the cause."""
    return f"{repository_of(image)} at {short_digest(image)}" if has_digest(image) else image


def _check(image: str) -> None:
    if not _REFERENCE.fullmatch(image):
        raise RuntimeFailure(f"{image!r} is not an image; write it like nginx:1.27")


def _full_name(image: str) -> tuple[str, str]:
    """The same for nginx and docker.io/library/nginx."""
    registry, path = resolve_repository_name(repository_of(image))
    return registry, path.removeprefix("library/") if registry == "docker.io" else path
