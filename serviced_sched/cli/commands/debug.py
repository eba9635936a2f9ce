"""`exec`, `run` and `port-forward`, which reach into a container on any host."""

import os
import re
import shlex
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from msgspec.structs import replace

from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    DryRun,
    Instances,
    Service,
    parse_option,
    split_instance,
)
from serviced_sched.cli.output import print_json, print_line, print_message
from serviced_sched.cli.tables import format_service
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import takes_remote_command
from serviced_sched.model import debug
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import parse_duration

if TYPE_CHECKING:
    from serviced_sched.client import Client

# A command's output is its own, so there is no --output.
_CommandTarget = Annotated[Target, Only("context", "server", "token_file", "ca_file")]
_Words = Annotated[
    list[str] | None, typer.Argument(metavar="-- COMMAND", help="A program and its arguments.")
]
_PORT_PAIR = re.compile(r"(?:(?P<local>[0-9]{0,5}):)?(?P<remote>[0-9]{1,5})")
_MAX_PORT = 65535
_BACKLOG = 1024


@dataclass
class CommandOptions:
    """How a command runs, and which of this process's streams it gets."""

    action: Annotated[
        str,
        typer.Option(
            "--action",
            "-a",
            metavar="NAME",
            help="Run one of its `actions`, with COMMAND appended.",
        ),
    ] = ""
    tty: Annotated[
        bool | None,
        typer.Option(
            "--tty/--no-tty",
            "-t/-T",
            help="Give it a terminal, or not. Default: only if nothing is redirected.",
        ),
    ] = None
    stdin: Annotated[
        bool, typer.Option("--stdin/--no-stdin", "-i/-n", help="Pass standard input on, or not.")
    ] = True
    user: Annotated[
        str, typer.Option("--user", "-u", metavar="USER[:GROUP]", help="Run it as this user.")
    ] = ""
    workdir: Annotated[
        str, typer.Option("--workdir", "-w", metavar="FOLDER", help="Run it in this folder.")
    ] = ""
    env: Annotated[
        list[str] | None,
        typer.Option(
            "--env",
            "-e",
            metavar="NAME[=VALUE]",
            help="Set a variable. With no value it gets this shell's, which suits a secret.",
        ),
    ] = None
    dry_run: DryRun = False

    def settings(self) -> dict[str, Any]:
        """Returns the fields of the request."""
        from serviced_sched.cli.terminal import has_terminal, terminal_size

        is_tty = self.stdin and has_terminal() if self.tty is None else self.tty
        environment = {"TERM": os.environ.get("TERM") or "xterm"} if is_tty else {}
        return {
            "action": self.action,
            "user": self.user,
            "working_dir": self.workdir,
            "environment": environment | dict(map(_parse_variable, self.env or ())),
            "terminal": terminal_size() if is_tty else None,
            "dry_run": self.dry_run,
        }

    def attach(self, client: "Client", request: debug.Exec | debug.Run) -> None:
        from serviced_sched.cli.terminal import run_attached

        if not self.dry_run:
            raise typer.Exit(run_attached(client, request, takes_input=self.stdin))
        print_line(f"Would run it in {_format_instance(_preview(client, request))}.")


@takes_remote_command
@command("exec web -- sh", "exec db -- pg_dump shop", "exec web/2 --action reload")
def exec_command(
    instance: Instances, words: _Words = None, *, options: CommandOptions, target: _CommandTarget
) -> None:
    """Run a command in an instance, and exit as it does."""
    name, index = split_instance(instance)
    if not (words or options.action):
        raise BadInput(f"there is no command to run; write it like `exec {instance} -- sh`")
    request = debug.Exec(
        service=name, index=index, command=tuple(words or ()), **options.settings()
    )
    with target.connect() as client:
        options.attach(client, request)


@takes_remote_command
@command("run backup", "run web -- python manage.py shell")
def run(
    service: Service,
    words: _Words = None,
    *,
    options: CommandOptions,
    entrypoint: Annotated[
        str | None, typer.Option(metavar="COMMAND", help='Replace the entrypoint; "" clears it.')
    ] = None,
    no_deps: Annotated[
        bool, typer.Option("--no-deps", help="Do not wait for the services that it depends on.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for the container to start.")
    ] = DEFAULT_TIMEOUT,
    remove: Annotated[
        bool, typer.Option("--rm", help="For Compose's habit: the container is always removed.")
    ] = False,
    target: _CommandTarget,
) -> None:
    """Run a one-off container with a service's settings, and exit as it does."""
    from serviced_sched.cli.project.hidden_tools import find_hidden_tool, store_hidden_tool

    request = debug.Run(
        service=service,
        command=tuple(words or ()),
        entrypoint=None
        if entrypoint is None
        else tuple(parse_option("entrypoint", shlex.split, entrypoint)),
        no_deps=no_deps,
        timeout=parse_option("timeout", parse_duration, timeout),
        **options.settings(),
    )
    with target.connect() as client:
        # This comes first, or another app's service of the same name would run in its place.
        if key := find_hidden_tool(client, service):
            store_hidden_tool(client, target, key, dry_run=options.dry_run)
        if not (key and options.dry_run):
            options.attach(client, replace(request, service=key or service))


class _PortPair(NamedTuple):
    local: int  # 0 picks a free one
    remote: int


@command("port-forward db 5432", "port-forward web/0 8080:80 :9090")
def port_forward(
    instance: Instances,
    ports: Annotated[
        list[str],
        typer.Argument(
            metavar="[LOCAL:]REMOTE", help="TCP ports. An empty LOCAL picks a free one."
        ),
    ],
    address: Annotated[
        str, typer.Option(metavar="ADDR", help="Listen here. Whoever can connect needs no token.")
    ] = "127.0.0.1",
    dry_run: DryRun = False,
    *,
    target: AgentTarget,
) -> None:
    """Forward local ports to an instance, until Ctrl-C."""
    import asyncio

    from serviced_sched.cli.terminal import wait_for_ending_signal
    from serviced_sched.client.debug import open_session
    from serviced_sched.client.debug_link import first_of

    name, index = split_instance(instance)
    pairs = [_parse_ports(text) for text in ports]
    remote_ports = tuple(dict.fromkeys(pair.remote for pair in pairs))
    request = debug.Forward(name, remote_ports, index, dry_run)

    async def forward() -> None:
        async with open_session(client, request) as session:
            _print_listeners(listeners, session.instance, target, dry_run)
            if not dry_run:
                await session.forward(listeners, partial(print_message, "warning"))

    with ExitStack() as stack:
        client = stack.enter_context(target.connect())
        listeners = {
            stack.enter_context(_listen(address, pair.local)): pair.remote for pair in pairs
        }
        asyncio.run(first_of(wait_for_ending_signal(), forward()))


def _parse_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name:
        raise BadInput("--env: a variable has no name; write it like NAME=VALUE")
    if not equals and name not in os.environ:
        raise BadInput(f"--env: {name} is not set here; export it, or write {name}=VALUE")
    return name, value if equals else os.environ[name]


def _parse_ports(text: str) -> _PortPair:
    if found := _PORT_PAIR.fullmatch(text):
        remote = int(found["remote"])
        local = remote if found["local"] is None else int(found["local"] or 0)
        if 0 < remote <= _MAX_PORT and local <= _MAX_PORT:
            return _PortPair(local, remote)
    raise BadInput(f"{text!r} is not [LOCAL:]REMOTE; write it like 5432, 8080:80 or :80")


def _listen(address: str, port: int) -> socket.socket:
    if not address:  # This is probably a script's unset variable, and must not mean every address.
        raise BadInput("--address is empty; give it a value, or leave it out")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "it is not an address of this machine"
        raise BadInput(
            f"cannot listen on {address}, port {port}: {reason}; pick another with LOCAL:REMOTE or "
            "--address"
        ) from None


def _print_listeners(
    listeners: dict[socket.socket, int], instance: debug.Started, target: Target, dry_run: bool
) -> None:
    rows = [
        {"app": instance.app, "service": instance.service, "index": instance.index}
        | {"host": instance.host, "address": each.getsockname()[0]}
        | {"local_port": each.getsockname()[1], "remote_port": remote}
        for each, remote in listeners.items()
    ]
    if target.is_json:
        print_json(rows)
        return
    verb = "Would forward" if dry_run else "Forwarding"
    for each, remote in listeners.items():
        address, port = each.getsockname()[:2]
        local = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        print_line(f"{verb} {local} to port {remote} of {_format_instance(instance)}.")


def _preview(client: "Client", request: debug.Request) -> debug.Started:
    import asyncio

    from serviced_sched.client.debug import open_session

    async def ask() -> debug.Started:
        async with open_session(client, request) as session:
            return session.instance

    return asyncio.run(ask())


def _format_instance(instance: debug.Started) -> str:
    return f"{format_service(instance.app, instance.service)}/{instance.index} on {instance.host}"
