"""The `recommend` command, which proposes reservations from measured use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import ComposeFlags, Services
from serviced_sched.cli.output import print_line, print_message, print_table, print_warnings
from serviced_sched.cli.tables import format_service
from serviced_sched.cli.target import AgentTarget
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, parsed_field
from serviced_sched.model.names import service_key
from serviced_sched.model.units import (
    counted,
    format_duration,
    format_list,
    format_size,
    parse_cpu,
    parse_duration,
)

if TYPE_CHECKING:
    from serviced_sched.model import api


@command(
    "recommend",
    "recommend web --min-history 1h",
    "recommend --patch compose.yaml > sizes.patch",
    "recommend --count-hosts -o json",
)
def recommend(
    names: Services = None,
    patch: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Print a patch for this file or Compose folder."),
    ] = None,
    hosts: Annotated[
        bool,
        typer.Option("--count-hosts", help="Only count the hosts that the proposals would take."),
    ] = False,
    min_history: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="With less, a proposal is provisional. Default: 12h."
        ),
    ] = None,
    *,
    compose: ComposeFlags,
    target: AgentTarget,
) -> None:
    """Propose reservations from the last week's use, and count the hosts that they would free.

    It changes nothing. Without --patch, --app shows only that app's services.
    """
    if patch and (hosts or target.is_json):
        raise BadInput("--patch prints only a patch; leave out --count-hosts and --output")
    if not patch and (compose.profile or compose.env_file):
        raise BadInput("--profile and --env-file are for the Compose files of --patch")
    seconds = None
    if min_history is not None:
        seconds = parsed_field("--min-history", parse_duration, min_history)
    client, services, app = target.connect(), names or (), compose.app
    if patch:
        _print_patch(client, services, seconds, patch, compose)
    elif hosts:
        target.show(client.recommended_hosts(*services, app=app, min_history=seconds), _print_hosts)
    else:
        rows = client.recommend(*services, app=app, min_history=seconds)
        target.show(rows, _print_rows)
        # A token that is limited to some apps may not learn how full the cluster is.
        if not target.is_json and any(map(_changes, rows)) and not client.whoami()["apps"]:
            print_line()
            _print_hosts(client.recommended_hosts(*services, app=app, min_history=seconds))


def _changes(row: api.Recommendation) -> dict[str, int]:
    """Returns the reservations to change, in millicores and bytes."""
    changes = {}
    if row["cpu"] not in (None, row["reserved"]["cpu"]):
        changes["cpu"] = parse_cpu(row["cpu"] or 0)
    if row["memory"] not in (None, row["reserved"]["memory"]):
        changes["memory"] = row["memory"] or 0
    return {} if row["provisional"] else changes


def _print_rows(rows: Sequence[api.Recommendation]) -> None:
    def figures(row: api.Recommendation) -> list[str]:
        columns = row["peak"], row["reserved"], row
        cores = ("?" if each["cpu"] is None else f"{each['cpu']:g}" for each in columns)
        sizes = ("?" if each["memory"] is None else format_size(each["memory"]) for each in columns)
        return [*cores, *sizes]

    headings = "CPU PEAK", "RESERVED", "PROPOSED", "MEMORY PEAK", "RESERVED", "PROPOSED"
    print_table(
        ("SERVICE", "HISTORY", *headings, "DETAIL"),
        (
            (
                format_service(row["app"], row["service"]),
                format_duration(row["history"]),
                *figures(row),
                "; ".join(row["notes"]),
            )
            for row in rows
        ),
    )


def _print_hosts(answer: api.RecommendedHosts) -> None:
    freed, current, proposed = answer["freed"], answer["current"], answer["proposed"]
    newly_overfull = set(proposed["overfull"]).difference(current["overfull"])
    if not answer["resized"]:
        print_line("No proposal changes a reservation, other than provisional ones.")
    elif proposed["pending"] > current["pending"] or newly_overfull:
        print_line("The proposals do not all fit.")
    elif freed < 0:
        print_line(f"The proposals would need {counted(-freed, 'more host')}.")
    else:
        print_line(f"The proposals would free {counted(freed, 'host') if freed else 'no host'}.")
    print_line(
        f"Hosts in use: {answer['in_use']}. After `rebalance --consolidate`: "
        f"{current['hosts']} with the present reservations, {proposed['hosts']} with the proposals."
    )
    if added := proposed["new_hosts"]:
        print_line(f"That includes {counted(added, 'new host')}, like the largest in the pool.")
    if pending := proposed["pending"]:
        print_line(f"{counted(pending, 'instance')} would be pending ({current['pending']} today).")
    if overfull := proposed["overfull"]:
        print_line(f"Instances that cannot move would overfill {format_list(overfull)}.")


def _print_patch(
    client: Client,
    services: Sequence[str],
    min_history: float | None,
    paths: Sequence[Path],
    compose: ComposeFlags,
) -> None:
    from serviced_sched.formats.patch.diff import unified_diff
    from serviced_sched.formats.patch.reservations import ReservationFiles

    files = ReservationFiles(paths, compose.to_options())
    rows = client.recommend(*services, min_history=min_history)
    by_key = {service_key(row["app"], row["service"]): row for row in rows}
    asked = by_key.keys() if services else files.services.keys()
    if not (keys := [key for key in files.services if key in by_key]):
        raise BadInput(
            f"the files define none of the cluster's {'named ' * bool(services)}services, but "
            f"{format_list(list(files.services)) or 'no service'}; check the files and --app"
        )
    for key in sorted(set(asked).difference(keys)):
        print_message("warning", f"{key} is not in the {'files' if services else 'cluster'}")
    wanted = {}
    for key in keys:
        row = by_key[key]
        if row["notes"]:
            print_message("warning", f"{key}: {'; '.join(row['notes'])}")
        if not row["provisional"]:
            wanted[key] = _changes(row)
    if len(wanted) < len(keys):
        print_message("note", "provisional proposals are left out; --min-history 0 includes them")
    edited, warnings = files.with_reservations(wanted)
    print_warnings(warnings)
    diff, folder = unified_diff(edited)
    if not diff:
        print_message("note", "there is nothing to change")
    elif folder != Path.cwd():
        print_message("note", f"apply this patch in {folder}")
    typer.echo(diff, nl=False)
