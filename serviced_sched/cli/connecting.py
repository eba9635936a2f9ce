"""What a command talks to: an agent, or a snapshot file."""

from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.cli.files import read_token
from serviced_sched.client import Client, Forbidden

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile


def connect(server: str | None, token_file: Path | None) -> Client:
    return Client(server, read_token(token_file) if token_file else None)


def look_at(
    server: str | None, token_file: Path | None, cluster: Path | None
) -> "Client | SnapshotFile":
    if cluster is None:
        return connect(server, token_file)
    from serviced_sched.cli.offline import SnapshotFile

    return SnapshotFile(cluster)


def check_in_sight(source: "Client | SnapshotFile", app: str | None) -> None:
    """Another app's rows are left out, and an empty list would pass for the truth."""
    token = source.whoami() if app is not None and isinstance(source, Client) else None
    if token and token["apps"] and app not in token["apps"]:
        limit = ", ".join(token["apps"])
        raise Forbidden(f"token {token['name']} is limited to {limit}, and cannot see app {app}")
