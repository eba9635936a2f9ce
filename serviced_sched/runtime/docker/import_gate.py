"""Holds an importer's command back until its redirects are in place.

The redirects live in the container's network namespace, which exists only once the container runs
and is new for each run. So the container starts as a shell that waits for a mark in that namespace,
and then replaces itself with the real command.
"""

from http import HTTPStatus

from docker import APIClient
from docker.errors import ImageNotFound

from serviced_sched.model.container_options import Hook
from serviced_sched.model.imports import is_shell_name
from serviced_sched.model.task import Task
from serviced_sched.runtime.conventions import IMPORTS_MARK, IMPORTS_MARK_FILE
from serviced_sched.runtime.docker.container import Document
from serviced_sched.runtime.docker.images import missing_image
from serviced_sched.runtime.interface import RuntimeFailure

_SHELL = "/bin/sh"
_PATIENCE_SECONDS = 60
_TICKS_PER_SECOND = 20

# The traps are for a shell that is process 1, to which signals have no default effect. Not every
# `sleep` takes a fraction. The variables are not exported, so the command does not see them.
_WAIT = f"""\
trap 'exit 143' TERM; trap 'exit 130' INT; trap 'exit 131' QUIT
_sched_ticks={_PATIENCE_SECONDS * _TICKS_PER_SECOND}
until read -r _sched_mark < {IMPORTS_MARK_FILE}; [ "$_sched_mark" = {IMPORTS_MARK} ]; do
  if [ $_sched_ticks -le 0 ]; then
    echo "its imports were not set up in {_PATIENCE_SECONDS}s; see the network daemon's log" >&2
    exit 1
  fi
  if PATH=$PATH:/bin:/usr/bin sleep {1 / _TICKS_PER_SECOND} 2>/dev/null
  then _sched_ticks=$((_sched_ticks - 1))
  else PATH=$PATH:/bin:/usr/bin sleep 1 || exit
    _sched_ticks=$((_sched_ticks - {_TICKS_PER_SECOND}))
  fi
done
exec "$@"
"""
_GATE = [_SHELL, "-c", _WAIT, "wait-for-imports"]


def gated(api: APIClient, config: Document, task: Task) -> Document:
    """The same request to create a container, with the wait in front of its command."""
    if not (task.imports and task.attachment):
        return config
    try:
        image = api.inspect_image(config["Image"])["Config"] or {}  # type: ignore[no-untyped-call, unused-ignore]
    except ImageNotFound as error:
        raise missing_image(task) from error
    if not (words := _command(config, image)):
        return config  # Docker refuses it, and says why
    variables = dict(
        entry.partition("=")[::2] for entry in [*(image.get("Env") or ()), *config["Env"]]
    )
    if odd := [f"{name}={value}" for name, value in variables.items() if not is_shell_name(name)]:
        words = ["env", "--", *odd, *words]
    return config | {"Entrypoint": _GATE, "Cmd": words}


def check_shell(api: APIClient, container: Document) -> None:
    """Docker's init would only exit with 127, which would seem to be about the command."""
    if _is_gated(container):
        url = f"{api.base_url}/v{api.api_version}/containers/{container['Id']}/archive"
        if api.head(url, params={"path": _SHELL}).status_code == HTTPStatus.NOT_FOUND:
            raise RuntimeFailure(
                f"its image has no {_SHELL}, which `imports` need; use an image with a shell, "
                "or remove the imports and reach the other services by name"
            )


def start_hooks(container: Document, task: Task) -> tuple[Hook, ...]:
    """Its `post_start` hooks, which may use the imports too."""
    hooks = task.container.post_start
    return (Hook(tuple(_GATE)), *hooks) if hooks and _is_gated(container) else hooks


def _is_gated(container: Document) -> bool:
    return bool((container["Config"].get("Entrypoint") or [])[-1:] == _GATE[-1:])


def _command(config: Document, image: Document) -> list[str]:
    """What Docker would run. A request that has an entrypoint gets no command from the image."""
    if (entrypoint := config["Entrypoint"]) is None:
        return [*(image.get("Entrypoint") or ()), *(config["Cmd"] or image.get("Cmd") or ())]
    return [*(() if entrypoint == [""] else entrypoint), *(config["Cmd"] or ())]
