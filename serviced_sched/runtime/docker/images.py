"""Getting a task's image onto the host."""

import re

from docker import APIClient
from docker.auth import resolve_repository_name
from docker.errors import APIError, NotFound

from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.credentials import login_for
from serviced_sched.runtime.docker.engine import explanation, failure
from serviced_sched.runtime.interface import RuntimeFailure

_REFUSED = re.compile(r"unauthorized|no basic auth|authentication required", re.IGNORECASE)
# Looser than Docker's grammar. The SDK puts it in a URL's path, where .. leads to another route.
_STEP = r"[A-Za-z0-9\[][A-Za-z0-9_.:@+\[\]-]*"
_REFERENCE = re.compile(f"{_STEP}(/{_STEP})*")


def fetch_image(api: APIClient, task: Task) -> None:
    if not _REFERENCE.fullmatch(task.image):
        raise RuntimeFailure(f"{task.image!r} is not an image; write it like nginx:1.27")
    if task.pull_policy != "always" and _is_present(api, task.image):
        return
    if task.pull_policy == "never":
        raise missing_image(task)
    if reason := _pull(api, task.image):
        registry, _ = resolve_repository_name(task.image)
        login = f"run `docker login {registry}` on this host as the agent's user"
        raise failure(f"pull {task.image}", reason, login if _REFUSED.search(reason) else "")


def missing_image(task: Task) -> RuntimeFailure:
    message = f"image {task.image} is not on this host"
    if task.pull_policy == "never":
        message += " and pull_policy is never; load or build it here, or change pull_policy"
    return RuntimeFailure(message)


def _is_present(api: APIClient, image: str) -> bool:
    try:
        api.inspect_image(image)  # type: ignore[no-untyped-call, unused-ignore]
    except NotFound:
        return False
    return True


def _pull(api: APIClient, image: str) -> str | None:
    """Why it failed, if it did. Once the download has begun, errors come inside the stream."""
    try:
        for event in api.pull(image, stream=True, decode=True, auth_config=login_for(image)):
            if problem := event.get("errorDetail", {}).get("message") or event.get("error"):
                return str(problem)
    except APIError as error:
        return explanation(error)
    return None
