"""Warnings for commands that succeed, but whose empty answer would pass for the truth."""

from collections.abc import Sized
from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.cli.output import tell
from serviced_sched.model.errors import did_you_mean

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
        tell("warning", f"no host is in pool {pool!r}{hint}")
    if host and host not in (hosts := {row["name"] for row in source.hosts()}):
        tell("warning", f"no host is named {host!r}{did_you_mean(host, hosts)}")
    if app and app not in (apps := {row["app"] for row in source.services()}):
        hint = did_you_mean(app, apps) or "; `services` shows their apps"
        tell("warning", f"no service is in app {app!r}{hint}")


def warn_of_unread_compose_file(command: str) -> None:
    """For a command that was given no file. Compose would have read this folder's."""
    from serviced_sched.formats.compose.project import usual_files

    try:
        found = usual_files(Path())
    except OSError:  # as in another user's home, after `sudo -u`
        return
    if found:
        tell("note", f"{found[0]} is not read unless it is named, as in `{command} .`")
