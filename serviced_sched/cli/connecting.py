"""What a command talks to: an agent, or a snapshot file."""

from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.cli.files import read_token
from serviced_sched.client import Client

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
