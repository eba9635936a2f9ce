"""Runs a container's `post_start` and `pre_stop` hooks."""

import logging
import time
from collections.abc import Sequence

from docker import APIClient
from docker.errors import APIError

from serviced_sched.model.container_options import Hook
from serviced_sched.model.quoted_output import QuotedAction
from serviced_sched.runtime.docker.container import Document, pre_stop_hooks
from serviced_sched.runtime.docker.engine import error_text, failure
from serviced_sched.runtime.docker.exec import run_hook

log = logging.getLogger(__name__)

_POST_START_SECONDS = 300


def run_post_start(api: APIClient, container: str, hooks: Sequence[Hook]) -> None:
    """Runs the hooks. If one fails the container is stopped, so it never serves without them."""
    if not (problem := _run_all(api, container, hooks, _POST_START_SECONDS)):
        return
    found = api.inspect_container(container)
    if found["State"]["Running"]:  # otherwise its own exit is the cause to report
        api.stop(container, timeout=found["Config"].get("StopTimeout"))
        raise failure(QuotedAction.RUN_POST_START, problem)


def run_pre_stop(api: APIClient, container: Document) -> int | None:
    """Runs the hooks, and returns the seconds of the grace period that are left.

    The hooks count against the grace period, because a lease allows for no more time than that.
    """
    grace: int | None = container["Config"].get("StopTimeout")
    if grace is None or not (hooks := pre_stop_hooks(container)):
        return grace
    began = time.monotonic()
    if _run_all(api, container["Id"], hooks, grace):
        # The hook's output is left out, as it may hold a secret.
        log.warning("%s: pre_stop failed or ran out of time", container["Name"].lstrip("/"))
    return max(0, round(grace - (time.monotonic() - began)))


def _run_all(api: APIClient, container: str, hooks: Sequence[Hook], seconds: float) -> str:
    """Runs hooks until one fails. Returns what went wrong, or an empty string."""
    deadline = time.monotonic() + seconds
    for hook in hooks:
        try:
            code, output = run_hook(api, container, hook, deadline - time.monotonic())
        except APIError as error:
            return error_text(error)
        if code:
            return f"{hook.command[0]} exited with code {code}: {output}".removesuffix(": ")
    return ""
