"""What a command talks to: an agent, or a snapshot file.

Warnings for commands that succeed, but whose empty answer would pass for the truth.
"""

from collections.abc import Sized
from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.cli.output import print_message
from serviced_sched.client import Client, Forbidden
from serviced_sched.client.config import find_ca_file, read_token
from serviced_sched.model.errors import BadInput, did_you_mean

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile


def connect(server: str | None, token_file: Path | None, ca_file: str | None) -> Client:
    token = read_token(token_file) if token_file else None
    return Client(server, token, ca_file=check_ca_file(ca_file))


def check_ca_file(ca_file: str | None) -> Path | None:
    if ca_file == "":  # a script's unset variable, which must not turn TLS off
        raise BadInput("--ca-file is empty; give it a value, or leave it out")
    return find_ca_file(ca_file)


def look_at(
    server: str | None, token_file: Path | None, ca_file: str | None, cluster: Path | None
) -> "Client | SnapshotFile":
    if cluster is None:
        return connect(server, token_file, ca_file)
    from serviced_sched.cli.offline import SnapshotFile

    return SnapshotFile(cluster)


def check_in_sight(source: "Client | SnapshotFile", app: str | None) -> None:
    """Another app's rows are left out, and an empty list would pass for the truth."""
    token = source.whoami() if app is not None and isinstance(source, Client) else None
    if token and token["apps"] and app not in token["apps"]:
        limit = ", ".join(token["apps"])
        raise Forbidden(f"token {token['name']} is limited to {limit}, and cannot see app {app}")


if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile
    from serviced_sched.client import Client


def warn_of_unknown(
    source: "Client | SnapshotFile",
    rows: Sized,
    *,
    pool: str | None = None,
    app: str | None = None,
    host: str | None = None,
) -> None:
    """It is no error, since a pool may have no host yet, and an app no service."""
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


def warn_of_unread_compose_file(command: str) -> None:
    """For a command that was given no file. Compose would have read this folder's."""
    from serviced_sched.formats.compose.project import find_default_files

    try:
        found = find_default_files(Path())
    except OSError:  # as in another user's home, after `sudo -u`
        return
    if found:
        print_message("note", f"{found[0]} is not read unless it is named, as in `{command} .`")
