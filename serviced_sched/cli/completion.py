"""Finds the service, app and host names for shell completion. Typer does the rest."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import typer

from serviced_sched.cli.deadline import BackgroundCall
from serviced_sched.cli.target import Target
from serviced_sched.client import Client
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.names import check_host_name, check_name, service_key

T = TypeVar("T")

_TIMEOUT = 1.0
_START_OF_NAME = re.compile(r"[\w.-]*")


def service_names(context: typer.Context, incomplete: str) -> list[str]:
    """Offers NAME, or APP.NAME if the name is ambiguous or the user is typing that form."""
    app = context.params.get("app")
    services = [each for each in _fetch_services(context, incomplete) if app in (None, each[0])]
    uses = Counter(name for _, name in services)
    return sorted(
        name if uses[name] == 1 and name.startswith(incomplete) else service_key(app, name)
        for app, name in services
    )


def app_names(context: typer.Context, incomplete: str) -> list[str]:
    return sorted({app for app, _ in _fetch_services(context, incomplete)})


def host_names(context: typer.Context, incomplete: str) -> list[str]:
    def ask(client: Client) -> list[str]:
        return sorted(check_host_name(row["name"]) for row in client.hosts())

    return _ask_agent(context, incomplete, ask)


def rejoin_bash_words(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns bash's completion variables with the words joined again.

    Bash splits words at : and =, which would turn --server HOST:PORT into another address.
    """
    if environment.get("_SERVICED_SCHED_COMPLETE") != "complete_bash":
        return {}
    words, cursor = environment["COMP_WORDS"].split("\n"), int(environment["COMP_CWORD"])
    typed = re.sub(r"\n(:+)(?:\n|$)", r"\1", "\n".join(words[:cursor]))
    before = [word for word in typed.split("\n") if word != "="]
    return {"COMP_WORDS": "\n".join([*before, *words[cursor:]]), "COMP_CWORD": str(len(before))}


def _fetch_services(context: typer.Context, incomplete: str) -> list[tuple[str, str]]:
    """Returns the app and the name of each service."""

    def ask(client: Client) -> list[tuple[str, str]]:
        return [(check_name(row["app"]), check_name(row["service"])) for row in client.services()]

    return _ask_agent(context, incomplete, ask)


def _ask_agent(
    context: typer.Context, incomplete: str, ask: Callable[[Client], list[T]]
) -> list[T]:
    """Returns what `ask` finds, or nothing after an error or a delay, which would disturb a prompt.

    `ask` must check each name, because zsh evaluates the names that it is offered.
    """
    # These options may come before the subcommand as well as after it.
    options: dict[str, Any] = context.find_root().params | {
        option: value for option, value in context.params.items() if value is not None
    }
    if options.get("cluster") or not _START_OF_NAME.fullmatch(incomplete):
        return []

    def call() -> list[T]:
        # The shell expands ~ only when the line is run.
        token_file = Path(options["token_file"]).expanduser() if options.get("token_file") else None
        ca_file = str(Path(options["ca_file"]).expanduser()) if options.get("ca_file") else None
        target = Target(
            context=options.get("context"),
            server=options.get("server"),
            token_file=token_file,
            ca_file=ca_file,
        )
        with target.connect() as client:
            return ask(client)

    try:
        return BackgroundCall(call, _TIMEOUT).result(if_late=[])
    except (SchedulerError, LookupError, RuntimeError, TypeError, ValueError):
        return []
