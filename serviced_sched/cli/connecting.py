"""What a command talks to: an agent, or a snapshot file."""

from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.client import Client, Forbidden
from serviced_sched.client.locating import named_ca_file
from serviced_sched.client.small_files import read_token
from serviced_sched.model.errors import BadInput

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile


def connect(server: str | None, token_file: Path | None, ca_file: str | None) -> Client:
    token = read_token(token_file) if token_file else None
    return Client(server, token, ca_file=authority_of(ca_file))


def authority_of(ca_file: str | None) -> Path | None:
    if ca_file == "":  # a script's unset variable, which must not turn TLS off
        raise BadInput("--ca-file is empty; give it a value, or leave it out")
    return named_ca_file(ca_file)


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
