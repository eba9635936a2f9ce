"""Pulls images, and reads which build an image is and what it declares."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager

from docker import APIClient
from docker.auth import resolve_repository_name
from docker.errors import APIError, NotFound

from serviced_sched.model.builds import (
    Names,
    RegistryAnswer,
    digest_of,
    has_digest,
    is_built,
    repository_of,
    short_digest,
)
from serviced_sched.model.task import HealthCheck, Task
from serviced_sched.runtime.docker.container import Document
from serviced_sched.runtime.docker.credentials import login_for
from serviced_sched.runtime.docker.engine import Engine, error_text, failure
from serviced_sched.runtime.interface import LOOKUP_SECONDS, RuntimeFailure

# Errors within a pull's stream have no status code. This pattern only adds advice to a message.
_LOGIN_REFUSED = re.compile(r"unauthorized|no basic auth|authentication required", re.IGNORECASE)
# This is looser than Docker's grammar. The SDK puts a reference in a URL's path, where ".." would
# lead to another route.
_PATH_SEGMENT = r"[A-Za-z0-9\[][A-Za-z0-9_.:@+\[\]-]*"
_REFERENCE = re.compile(f"{_PATH_SEGMENT}(/{_PATH_SEGMENT})*")
_NANOSECONDS = 1e9
# Docker's defaults for a HEALTHCHECK.
_DEFAULT_PERIOD, _DEFAULT_RETRIES, _DEFAULT_SHELL = 30.0, 3, ("/bin/sh", "-c")
_REGISTRY_CALLS_AT_ONCE = 16
_TOO_SLOW = RegistryAnswer(problem=f"its registry did not answer within {LOOKUP_SECONDS} s")


def fetch_image(
    api: APIClient, task: Task, pulling: Callable[[], AbstractContextManager[None]]
) -> Names:
    """Pulls the task's image if needed. Returns the names of the build that the task will run.

    Any pull happens within the context of `pulling`.
    """
    if is_built(task.image_build):  # No registry has it, and the worker has loaded it by now.
        return task.image_build, inspect_task_image(api, task)["Id"]
    names = local_names(api, task.exact_image, task.image)
    is_exact = bool(task.image_build) or has_digest(task.image)
    may_use_local = is_exact or task.pull_policy != "always"
    if names and may_use_local and (task.pull_policy == "never" or _is_for_platform(api, task)):
        return names
    if task.pull_policy == "never":
        raise missing_image(task)
    try:
        with pulling():
            if task.image_build:
                _pull_build(api, task)
            else:
                _pull(api, task.image, task.container.platform)
    except RuntimeFailure:
        if not names:  # use the local image, so that a registry outage blocks no repair
            raise
    if names := local_names(api, task.exact_image, task.image):
        return names
    raise missing_image(task)


def inspect_task_image(api: APIClient, task: Task) -> Document:
    """Raises RuntimeFailure if the image that the task runs is not on this host."""
    if image := find_image(api, task.exact_image):
        return image
    raise missing_image(task)


def find_image(api: APIClient, reference: str) -> Document | None:
    try:
        image: Document = api.inspect_image(reference)  # type: ignore[no-untyped-call, unused-ignore]
    except NotFound:
        return None
    return image


def add_tag(api: APIClient, image: str, name: str) -> None:
    repository = repository_of(name)
    api.tag(image, repository, name[len(repository) + 1 :] or "latest")


def uses_containerd_store(info: Document) -> bool:
    return dict(info.get("DriverStatus") or ()).get("driver-type") == "io.containerd.snapshotter.v1"


def images_folder(info: Document) -> str:
    """Docker does not say where a containerd that it does not run itself keeps the images."""
    is_shared = (info.get("Containerd") or {}).get("Address") == "/run/containerd/containerd.sock"
    is_elsewhere = is_shared and uses_containerd_store(info)
    return "/var/lib/containerd" if is_elsewhere else str(info["DockerRootDir"])


def is_same_repository(name: str, other: str) -> bool:
    return _full_name(name) == _full_name(other)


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
    """Returns the names of the local image `reference` as a build of `image`, or none if absent."""
    _check_reference(reference)
    found = find_image(api, reference)
    # Otherwise any app could run another's built image, by naming the first digits of its id.
    if not found or (found.get("RepoTags") and all(map(is_built, found["RepoTags"]))):
        return ()
    repository, image_id = repository_of(image), found["Id"]
    pulled = [
        f"{repository}@{digest_of(name)}"
        for name in sorted(found.get("RepoDigests") or ())
        if is_same_repository(name, image)
    ]
    # The containerd image store lists the id as a digest even for an image that was built here.
    if any(digest_of(name) == image_id for name in pulled):
        return image_id, *pulled
    return *pulled, image_id


def registry_build(api: APIClient, image: str) -> str:
    """Returns the build that the registry now has under this name. Nothing is pulled."""
    _check_reference(image)
    found = api.inspect_distribution(image, auth_config=login_for(image))  # type: ignore[no-untyped-call, unused-ignore]
    return f"{repository_of(image)}@{found['Descriptor']['digest']}"


def image_health_check(api: APIClient, image: str) -> HealthCheck | None:
    """Returns the image's own HEALTHCHECK. The worker runs it, and Docker does not."""
    try:
        config = api.inspect_image(image).get("Config") or {}  # type: ignore[no-untyped-call, unused-ignore]
    except NotFound:  # the image was removed by force while its container runs
        return None
    check = config.get("Healthcheck") or {}
    match check.get("Test"):
        case ["CMD", *words] if words:
            test = tuple(words)
        case ["CMD-SHELL", *words] if words:
            test = (*(config.get("Shell") or _DEFAULT_SHELL), *words)
        case _:
            return None
    return HealthCheck(
        test=test,
        interval=check.get("Interval", 0) / _NANOSECONDS or _DEFAULT_PERIOD,
        timeout=check.get("Timeout", 0) / _NANOSECONDS or _DEFAULT_PERIOD,
        retries=check.get("Retries") or _DEFAULT_RETRIES,
        start_period=check.get("StartPeriod", 0) / _NANOSECONDS,
        start_interval=check.get("StartInterval", 0) / _NANOSECONDS,
    )


class DockerImages:
    """The `ImageSource` for this host's Docker. The agent that handles an `apply` asks it."""

    def __init__(self) -> None:
        self._engine = Engine()

    def on_host(self, images: Sequence[str]) -> dict[str, Names]:
        with self._engine.session("inspect images", LOOKUP_SECONDS) as api:
            return {image: local_names(api, image, image) for image in images}

    def has(self, images: Sequence[str]) -> dict[str, bool]:
        for image in images:
            _check_reference(image)
        with self._engine.session("inspect images", LOOKUP_SECONDS) as api:
            return {image: find_image(api, image) is not None for image in images}

    def in_registry(self, images: Sequence[str]) -> dict[str, RegistryAnswer]:
        threads = ThreadPoolExecutor(_REGISTRY_CALLS_AT_ONCE, "registry")
        lookups = {image: threads.submit(self._ask_registry, image) for image in images}
        done, _ = wait(lookups.values(), LOOKUP_SECONDS)
        threads.shutdown(wait=False, cancel_futures=True)
        return {image: a.result() if a in done else _TOO_SLOW for image, a in lookups.items()}

    def _ask_registry(self, image: str) -> RegistryAnswer:
        try:
            # This timeout is longer than the deadline, so that a silent registry is not reported as
            # a silent daemon.
            with self._engine.session("ask its registry", LOOKUP_SECONDS + 1) as api:
                return RegistryAnswer(registry_build(api, image))
        except RuntimeFailure as error:
            return RegistryAnswer(problem=str(error))


def _pull_build(api: APIClient, task: Task) -> None:
    tagged = local_names(api, task.image, task.image)
    if has_digest(task.image_build):
        _pull(api, task.image_build, task.container.platform)
        # The tag moves as with `docker pull`, but not away from an image that was built here.
        if not tagged or any(map(has_digest, tagged)):
            add_tag(api, task.image_build, task.image)
    elif not tagged or any(map(has_digest, tagged)):
        _pull_by_id(api, task, may_move_tag=not tagged or has_digest(tagged[0]))


def _pull_by_id(api: APIClient, task: Task, *, may_move_tag: bool) -> None:
    """Pulls a build that is known only by its image id. It may have been pushed since."""
    platform = task.container.platform
    # In the containerd image store an id is a digest too.
    as_digest = f"{repository_of(task.image)}@{task.image_build}"
    if not _try_pull(api, as_digest, platform) or not may_move_tag:
        return
    was_tagged = local_names(api, task.image, task.image)
    if _try_pull(api, task.image, platform) or was_tagged:
        return
    if not local_names(api, task.image_build, task.image):
        api.remove_image(task.image)  # otherwise the next `apply` would find this other build here


def _is_for_platform(api: APIClient, task: Task) -> bool:
    """Whether the local image is for the task's platform. One name can cover several platforms."""
    if not task.container.platform:
        return True
    found = api.inspect_image(task.exact_image)  # type: ignore[no-untyped-call, unused-ignore]
    actual = (found.get(key) for key in ("Os", "Architecture", "Variant"))
    requested = task.container.platform.lower().split("/")
    return all(has in (None, "", wanted) for has, wanted in zip(actual, requested, strict=False))


def _pull(api: APIClient, image: str, platform: str) -> None:
    if reason := _try_pull(api, image, platform):
        registry, _ = resolve_repository_name(image)
        login = f"run `docker login {registry}` on this host as the agent's user"
        raise failure(
            f"pull {_short_name(image)}", reason, login if _LOGIN_REFUSED.search(reason) else ""
        )


def _try_pull(api: APIClient, image: str, platform: str) -> str | None:
    """Returns the error of a failed pull. Once the download begins, errors come in the stream."""
    try:
        events = api.pull(
            image, stream=True, decode=True, auth_config=login_for(image), platform=platform or None
        )
        for event in events:
            if problem := event.get("errorDetail", {}).get("message") or event.get("error"):
                return str(problem)
    except APIError as error:
        return error_text(error)
    return None


def _short_name(image: str) -> str:
    """Shortens a digest, which would leave no room for the cause in a report's message."""
    return f"{repository_of(image)} at {short_digest(image)}" if has_digest(image) else image


def _check_reference(image: str) -> None:
    if not _REFERENCE.fullmatch(image):
        raise RuntimeFailure(f"{image!r} is not an image; write it like nginx:1.27")


def _full_name(image: str) -> tuple[str, str]:
    """Returns the registry and path, which are the same for nginx and docker.io/library/nginx."""
    registry, path = resolve_repository_name(repository_of(image))
    return registry, path.removeprefix("library/") if registry == "docker.io" else path
