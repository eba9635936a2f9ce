"""`context` and `logout`: list, choose and remove the clusters that `login` has stored."""

import os
from collections.abc import Sequence
from typing import Annotated, TypedDict

import typer

from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line, print_message, print_table, would_be
from serviced_sched.cli.target import Target, context_names
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.client import config
from serviced_sched.client.contexts import UP, Contexts, Login, edit_contexts, load_contexts
from serviced_sched.client.destination import open_context
from serviced_sched.client.pinning import split_certificates
from serviced_sched.model.errors import BadInput, SchedulerError

_Printer = Annotated[Target, Only("output")]


class ContextRow(TypedDict):
    """A context, without its token."""

    name: str
    current: bool
    servers: list[str]
    ca_fingerprints: list[str]  # empty if it uses the system's CAs, or no TLS
    problem: str  # why it cannot be used, or empty


@command("context list")
def list_contexts(target: _Printer) -> None:
    """List the contexts, with the fingerprints of their CAs."""
    saved = load_contexts()
    has_up = saved.current == UP or config.find_running_up()
    rows = [context_row(saved, name) for name in (*sorted(saved.contexts), *[UP] * bool(has_up))]
    target.show(rows, _print_contexts)
    warn_of_overrides()


@command("context use prod", "context use up  # the running `up`")
def use(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A context.", autocompletion=context_names)
    ],
    target: _Printer,
    dry_run: DryRun = False,
) -> None:
    """Make later commands go to this context's cluster."""
    with edit_contexts(dry_run=dry_run) as saved:
        open_context(saved, name)  # A context that cannot be used must not become current.
        saved.use(name)
    outcome = would_be(dry_run, "current", "is now current")
    target.show(context_row(saved, name), lambda _: print_line(f"Context {name} {outcome}."))
    warn_of_overrides()


@command("logout", "logout prod")
def logout(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME", help="A context. Default: the one in use.", autocompletion=context_names
        ),
    ] = None,
    *,
    target: Annotated[Target, Only("context", "output")],
    dry_run: DryRun = False,
) -> None:
    """Remove a context and its token from this machine. `token revoke` ends the token itself."""
    with edit_contexts(dry_run=dry_run) as saved:
        if name is None and (name := target.context) is None:
            name = os.environ.get(config.CONTEXT_VARIABLE, "").strip() or saved.current
        if name in ("", UP):
            raise BadInput("name the context to remove; `serviced-sched context list` shows them")
        had_token = isinstance(saved.get(name), Login)
        saved.remove(name)
    note = " Its token works until it expires or is revoked." if had_token else ""
    outcome = would_be(dry_run, "removed", "is removed")
    target.show({"name": name}, lambda _: print_line(f"Context {name} {outcome}.{note}"))


def context_row(saved: Contexts, name: str) -> ContextRow:
    servers, fingerprints, problem = [], [], ""
    try:
        found = open_context(saved, name)
        servers = list(found.servers)
        if found.ca and isinstance(found.ca, str):
            fingerprints = list(split_certificates(found.ca.encode()))
    except SchedulerError as error:
        problem = str(error)
    except ValueError:
        problem = "its CA's certificate is damaged; run `serviced-sched login` again"
    return {
        "name": name,
        "current": name == saved.current,
        "servers": servers,
        "ca_fingerprints": fingerprints,
        "problem": problem,
    }


def warn_of_overrides() -> None:
    if names := [name for name in config.OVERRIDING_VARIABLES if os.environ.get(name)]:
        print_message(
            "note", f"the environment comes before the current context; unset {', '.join(names)}"
        )


def _print_contexts(rows: Sequence[ContextRow]) -> None:
    cells = (
        (
            "*" if row["current"] else "",
            row["name"],
            ",".join(row["servers"]),
            ",".join(row["ca_fingerprints"]),
            row["problem"],
        )
        for row in rows
    )
    print_table(("CURRENT", "NAME", "SERVERS", "CA", "PROBLEM"), cells)


GROUP = command_group(
    "context",
    "List and choose the clusters that `login` has stored.",
    {"list": list_contexts, "use": use},
)
