"""`images`: lists the images and files that the cluster keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import OfApp
from serviced_sched.cli.output import print_table
from serviced_sched.cli.target import AgentTarget, check_token_sees_app, warn_if_filter_is_unknown
from serviced_sched.model.builds import short_digest
from serviced_sched.model.units import format_list, format_size

if TYPE_CHECKING:
    from serviced_sched.model.api import ImageRow


@command("images --app shop")
def images(app: OfApp = None, *, target: AgentTarget) -> None:
    """List the images and files that `apply` has sent, and the hosts that keep them."""
    client = target.connect()
    check_token_sees_app(client, app)
    rows = [row for row in client.images() if app in (None, row["app"])]
    warn_if_filter_is_unknown(client, rows, app=app)
    target.show(rows, _print_images)


def _print_images(rows: Sequence[ImageRow]) -> None:
    print_table(
        ("APP", "KIND", "DIGEST", "SIZE", "USED BY", "HOSTS"),
        (
            (
                row["app"],
                row["kind"],
                short_digest(row["digest"]),
                format_size(row["size"]),
                format_list(row["versions"]),
                _describe_hosts(row),
            )
            for row in rows
        ),
    )


def _describe_hosts(row: ImageRow) -> str:
    hosts = ", ".join([*row["hosts"], *(f"{host} (away)" for host in row["absent_hosts"])])
    return hosts if row["hosts"] else f"{hosts or 'none'}; apply it again"
