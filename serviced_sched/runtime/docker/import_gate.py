"""Delays the command of a container with `imports` until its redirects are in place.

The redirects live in the container's network namespace, which exists only once the container runs
and is new for each run. So the container starts as a shell script, the "gate", that waits for a
mark in that namespace and then replaces itself with the real command.
"""

from http import HTTPStatus

from docker import APIClient

from serviced_sched.model.container_options import Hook
from serviced_sched.model.imports import is_shell_name
from serviced_sched.model.task import Task
from serviced_sched.runtime.common import IMPORTS_MARK, IMPORTS_MARK_FILE
from serviced_sched.runtime.docker.container import Document, environment_of
from serviced_sched.runtime.docker.images import inspect_task_image
from serviced_sched.runtime.interface import RuntimeFailure

_SHELL = "/bin/sh"
_TIMEOUT_SECONDS = 60
_TICKS_PER_SECOND = 20

# The traps are needed when the shell is process 1, which ignores signals by default. Not every
# `sleep` accepts a fraction. The variables are not exported, so the command does not see them.
_WAIT = f"""\
trap 'exit 143' TERM; trap 'exit 130' INT; trap 'exit 131' QUIT
_sched_ticks={_TIMEOUT_SECONDS * _TICKS_PER_SECOND}
until read -r _sched_mark < {IMPORTS_MARK_FILE}; [ "$_sched_mark" = {IMPORTS_MARK} ]; do
  if [ $_sched_ticks -le 0 ]; then
    echo "its imports were not set up in {_TIMEOUT_SECONDS}s; see the network daemon's log" >&2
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


def with_gate(api: APIClient, config: Document, task: Task) -> Document:
    """Returns the create request with the gate in front of its command, if it has imports."""
    if not (task.imports and task.attachment):
        return config
    image = inspect_task_image(api, task)["Config"] or {}
    if not (words := _effective_command(config, image)):
        return config  # Docker refuses it, and says why
    variables = environment_of([*(image.get("Env") or ()), *config["Env"]])
    if shell_drops := [f"{k}={value}" for k, value in variables.items() if not is_shell_name(k)]:
        words = ["env", "--", *shell_drops, *words]
    return config | {"Entrypoint": _GATE, "Cmd": words}


def check_shell(api: APIClient, container: Document) -> None:
    """Refuses an image with no shell. Its exit code 127 would seem to be the command's fault."""
    if _is_gated(container):
        url = f"{api.base_url}/v{api.api_version}/containers/{container['Id']}/archive"
        if api.head(url, params={"path": _SHELL}).status_code == HTTPStatus.NOT_FOUND:
            raise RuntimeFailure(
                f"its image has no {_SHELL}, which `imports` need; use an image with a shell, "
                "or remove the imports and reach the other services by name"
            )


def start_hooks(container: Document, task: Task) -> tuple[Hook, ...]:
    """Returns the `post_start` hooks, after a hook that waits for the imports if there are any."""
    hooks = task.container.post_start
    return (Hook(tuple(_GATE)), *hooks) if hooks and _is_gated(container) else hooks


def _is_gated(container: Document) -> bool:
    return bool((container["Config"].get("Entrypoint") or [])[-1:] == _GATE[-1:])


def _effective_command(config: Document, image: Document) -> list[str]:
    """Returns what Docker would run. A request with an entrypoint ignores the image's command."""
    if (entrypoint := config["Entrypoint"]) is None:
        return [*(image.get("Entrypoint") or ()), *(config["Cmd"] or image.get("Cmd") or ())]
    return [*(() if entrypoint == [""] else entrypoint), *(config["Cmd"] or ())]
