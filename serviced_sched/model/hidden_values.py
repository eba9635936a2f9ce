"""Says which of a task's values are hidden from viewers."""

import re
from collections.abc import Callable
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from serviced_sched.model.container_options import Hook
from serviced_sched.model.service import Service
from serviced_sched.model.task import Command, HealthCheck, Task

# It is given a value's place in its task, and the value. It returns another, or None to keep it.
Substitute = Callable[[str, str], str | None]

HIDDEN: Final = "<hidden>"
_PLACEHOLDER = re.compile(rb"<hidden:[0-9a-f]{8}>")
# Labels are published to Prometheus and Traefik. But middlewares are not, and may hold passwords.
_MIDDLEWARE_LABEL = re.compile(r"traefik\.\w+\.middlewares\.", re.IGNORECASE)


def placeholder(digest: str) -> str:
    return f"<hidden:{digest[:8]}>"


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.fullmatch(text.encode()) is not None


def has_placeholders(service: Service) -> bool:
    return _PLACEHOLDER.search(msgspec.json.encode((service.task, service.actions))) is not None


def substitute_values(task: Task, substitute: Substitute) -> Task:
    """Returns the task with a substitute for each value that viewers may not see.

    Commands and options count, because files interpolate variables into them.
    """

    def text(place: str, value: str) -> str:
        return value if (new := substitute(place, value)) is None else new

    def texts(place: str, values: dict[str, str]) -> dict[str, str]:
        return {name: text(f"{place} {name}", value) for name, value in values.items()}

    def command(place: str, words: Command | None) -> Any:
        return (new,) if words and (new := substitute(place, repr(words))) else words

    def hooks(place: str, listed: tuple[Hook, ...]) -> tuple[Hook, ...]:
        return tuple(
            replace(
                hook,
                command=command(f"{place} {number}", hook.command),
                environment=texts(f"{place} {number}", hook.environment),
            )
            for number, hook in enumerate(listed)
        )

    def healthcheck(check: HealthCheck) -> HealthCheck:
        if (http := check.http) and http.path != "/":
            http = replace(http, path="/" + text("healthcheck path", http.path[1:]))
        return replace(check, test=command("healthcheck", check.test), http=http)

    def driver_options(source: str, options: dict[str, str]) -> dict[str, str]:
        # The type of file system decides where an instance may go.
        public = {name: value for name, value in options.items() if name == "type"}
        return texts(f"volume {source}", options) | public

    container, logging = task.container, task.container.logging
    middlewares = {k: v for k, v in task.labels.items() if _MIDDLEWARE_LABEL.match(k)}
    return replace(
        task,
        command=command("command", task.command),
        entrypoint=command("entrypoint", task.entrypoint),
        environment=texts("environment", task.environment),
        labels=task.labels | texts("label", middlewares),
        configs=tuple(
            replace(file, content=text(f"config {file.target}", file.content))
            for file in task.configs
        ),
        # A digest would let a viewer test guesses about a file, or mount it in another service.
        project_files=tuple(
            replace(files, digest=text(f"project files {files.target}", files.digest))
            for files in task.project_files
        ),
        healthcheck=task.healthcheck and healthcheck(task.healthcheck),
        volumes=tuple(
            replace(each, driver_opts=driver_options(each.source, each.driver_opts))
            for each in task.volumes
        ),
        devices=tuple(
            replace(each, options=tuple(texts(f"device {each.kind}", dict(each.options)).items()))
            for each in task.devices
        ),
        container=replace(
            container,
            logging=replace(logging, options=texts("logging", logging.options)),
            annotations=texts("annotation", container.annotations),
            post_start=hooks("post_start", container.post_start),
            pre_stop=hooks("pre_stop", container.pre_stop),
        ),
    )


def assume_same_values(new: Task, stored: Task) -> Task:
    """Returns the new task with the stored one's placeholders, wherever both have a value."""
    known: dict[str, str] = {}

    def note(place: str, value: str) -> None:
        if found := _PLACEHOLDER.search(value.encode(errors="replace")):
            known[place] = found[0].decode()

    substitute_values(stored, note)
    return substitute_values(new, lambda place, _: known.get(place))
