"""Says which of a task's values are hidden from viewers, and which messages may quote them."""

import re
from collections.abc import Callable
from copy import copy
from typing import Any, Final, TypeVar

import msgspec
from msgspec.structs import replace

from serviced_sched.model.container_options import Hook
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.task import Command, HealthCheck, Task

T = TypeVar("T")

# It is given a value's place in its task, and the value. It returns another, or None to keep it.
Substitute = Callable[[str, str], str | None]

HIDDEN: Final = "<hidden>"
_PLACEHOLDER = re.compile(rb"<hidden:[0-9a-f]{8}>")
# Labels are published to Prometheus and Traefik. But middlewares are not, and may hold passwords.
_MIDDLEWARE_LABEL = re.compile(r"traefik\.\w+\.middlewares\.", re.IGNORECASE)

# What follows these words was written by a service's own program or by Docker, and may hold a value
# in any form. Events and jobs repeat such messages, and outlive the values, so searching for the
# values themselves would not do. A revision is a hash of them, against which guesses can be tested.
_QUOTE = re.compile(
    r"(health check failed(?:: exit code \d+)?+(?=:)|cannot start the (?:container|process)"
    r"|cannot run post_start|cannot split)[: ].*|(revisions/|its revision )[0-9a-f]{16}",
    re.DOTALL,
)
_QUOTE_STARTS = (b"health check failed", b"cannot ", b"revisions/", b"its revision ")


def placeholder(digest: str) -> str:
    return f"<hidden:{digest[:8]}>"


def has_placeholders(task: Task) -> bool:
    return _PLACEHOLDER.search(msgspec.json.encode(task)) is not None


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


def hide_quotes(answer: T) -> T:
    """Returns a text, or JSON data, without the parts of messages that may hold a hidden value."""
    value: Any = answer
    if isinstance(value, str):
        value = _QUOTE.sub(lambda found: (found[2] or f"{found[1]}: ") + HIDDEN, value)
    elif not any(map(msgspec.json.encode(value, enc_hook=str).__contains__, _QUOTE_STARTS)):
        pass  # Most answers have no such message, and this finds that out quickly.
    elif isinstance(value, dict):
        value = {hide_quotes(key): hide_quotes(item) for key, item in value.items()}
    elif isinstance(value, tuple):
        value = tuple(map(hide_quotes, value))
    else:
        value = copy(value)  # A page of a list keeps its cursor.
        value[:] = map(hide_quotes, value)
    hidden: T = value
    return hidden


def hide_quotes_in_error(error: BadInput | Blocked) -> BadInput | Blocked:
    if isinstance(error, Blocked):
        return type(error)(hide_quotes(str(error)))
    return type(error)(*(replace(p, message=hide_quotes(p.message)) for p in error.problems))
