"""What a command talks to: an agent, or a snapshot file."""

from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.cli.options import read_text
from serviced_sched.client import Client
from serviced_sched.client.locating import checked_token

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile


def connect(server: str | None, token_file: Path | None) -> Client:
    return Client(server, checked_token(read_text(token_file)) if token_file else None)


def look_at(
    server: str | None, token_file: Path | None, cluster: Path | None
) -> "Client | SnapshotFile":
    if cluster is None:
        return connect(server, token_file)
    from serviced_sched.cli.offline import SnapshotFile

    return SnapshotFile(cluster)
