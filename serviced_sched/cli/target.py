"""`Target`: the cluster that a command works on, and how the command prints its result."""

from __future__ import annotations

from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from serviced_sched import __version__
from serviced_sched.cli.decorators import Only
from serviced_sched.cli.output import Format, print_message, show
from serviced_sched.client import Client, Forbidden
from serviced_sched.client.config import find_ca_file, read_token
from serviced_sched.client.contexts import UP, load_contexts
from serviced_sched.model.errors import BadInput, Unreachable, did_you_mean
from serviced_sched.model.names import check_host_name

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile

T = TypeVar("T")


def context_names() -> list[str]:
    """Offers the names for shell completion. Each is checked, because zsh evaluates them."""
    with suppress(BadInput, ValueError):
        return [*map(check_host_name, load_contexts().contexts), UP]
    return []


Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
ClusterFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Work on a snapshot, with no agent.")
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="ADDR",
        help="Any agent, or several with commas. Default: SERVICED_SCHED_SERVER, or the context's.",
    ),
]
ContextName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="From `login`. Default: SERVICED_SCHED_CONTEXT, the current one, or a running `up`.",
        autocompletion=context_names,
    ),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Holds the token. Default: the value of SERVICED_SCHED_TOKEN, or the file in "
        "SERVICED_SCHED_TOKEN_FILE.",
    ),
]
CaFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="The CA of the agent's certificate. Default: SERVICED_SCHED_CA_FILE."
    ),
]


@dataclass
class Target:
    """The shared options, for a command that works on an agent or on a snapshot file."""

    output: Output = Format.table
    cluster: ClusterFile = None
    context: ContextName = None
    server: Server = None
    token_file: TokenFile = None
    ca_file: CaFile = None
    _has_connected: bool = field(default=False, init=False)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Explains a field that is missing from the answer of an agent of another version."""
        if not (isinstance(error, KeyError) and self._has_connected):
            return
        with self.connect() as client:
            version = client.status()["version"]
        if version != __version__:
            raise Unreachable(
                f"the agent at {client.server} is version {version}, and this command, which is "
                f"version {__version__}, cannot read its answer; use an agent of the same version "
                "with --server. Any change that the command made is stored"
            ) from error

    @property
    def is_json(self) -> bool:
        return self.output is Format.json

    def connect(self) -> Client:
        self._has_connected = True
        token = read_token(self.token_file) if self.token_file else None
        return Client(self.server, token, ca_file=check_ca_file(self.ca_file), context=self.context)

    def open(self) -> Client | SnapshotFile:
        """Returns the snapshot that --cluster names, or else a client. Their methods match."""
        if self.cluster is None:
            return self.connect()
        from serviced_sched.cli.offline import SnapshotFile

        return SnapshotFile(self.cluster)

    def show(self, data: T, print_as_table: Callable[[T], None]) -> None:
        show(data, self.output, print_as_table)


# A command that needs an agent takes this, and so has no --cluster.
AgentTarget = Annotated[Target, Only("output", "context", "server", "token_file", "ca_file")]


def check_ca_file(ca_file: str | None) -> Path | None:
    """Returns the CA file that --ca-file or the environment names."""
    if ca_file == "":  # This is probably a script's unset variable, and must not turn TLS off.
        raise BadInput("--ca-file is empty; give it a value, or leave it out")
    return find_ca_file(ca_file)


def check_token_sees_app(source: Client | SnapshotFile, app: str | None) -> None:
    """Raises Forbidden if the token cannot see the app, whose list would wrongly look empty."""
    token = source.whoami() if app is not None and isinstance(source, Client) else None
    if token and token["apps"] and app not in token["apps"]:
        limit = ", ".join(token["apps"])
        raise Forbidden(f"token {token['name']} is limited to {limit}, and cannot see app {app}")


def warn_if_filter_is_unknown(
    source: Client | SnapshotFile,
    rows: Sized,
    *,
    pool: str | None = None,
    app: str | None = None,
    host: str | None = None,
) -> None:
    """Warns if a list is empty and a filter names something that does not exist.

    This is not an error, because a pool may have no host yet, and an app may have no service.
    """
    if rows:
        return
    if pool and pool not in (pools := {row["pool"] for row in source.hosts()}):
        hint = did_you_mean(pool, pools) or "; `hosts` shows their pools"
        print_message("warning", f"no host is in pool {pool!r}{hint}")
    if host and host not in (hosts := {row["name"] for row in source.hosts()}):
        print_message("warning", f"no host is named {host!r}{did_you_mean(host, hosts)}")
    if app and app not in (apps := {row["app"] for row in source.services()}):
        hint = did_you_mean(app, apps) or "; `services` shows their apps"
        print_message("warning", f"no service is in app {app!r}{hint}")
