"""Options that several commands share.

The options of the commands that make jobs, and what those say of their jobs.
"""

import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from serviced_sched.cli.completion import app_names, host_names, service_names
from serviced_sched.cli.output import print_line, print_warnings
from serviced_sched.cli.tables import Row
from serviced_sched.model.errors import BadInput
from serviced_sched.model.job import check_reason, parse_dependency, parse_priority
from serviced_sched.model.units import format_list

T = TypeVar("T")

DEFAULT_TIMEOUT = "10m"


class Format(StrEnum):
    table = "table"
    json = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="ADDR", help="Any agent. Default: SERVICED_SCHED_SERVER, or a running `up`."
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
        metavar="FILE", help="Vouches for the agent's certificate. Default: SERVICED_SCHED_CA_FILE."
    ),
]
ClusterFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Work on a snapshot, with no agent.")
]
Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE",
        help="Definition, Compose or serviced files, or their folders; - is standard input.",
    ),
]
ComposeApp = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The app of Compose files. Default: COMPOSE_PROJECT_NAME, `name:`, or the folder.",
        autocompletion=app_names,
    ),
]
Profiles = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A Compose profile. Default: COMPOSE_PROFILES."),
]
EnvFiles = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Variables for Compose files. Default: .env."),
]
_SERVICE = typer.Argument(metavar="SERVICE", help="NAME or APP.NAME.", autocompletion=service_names)
Service = Annotated[str, _SERVICE]
Services = Annotated[list[str] | None, _SERVICE]
Instances = Annotated[
    str,
    typer.Argument(
        metavar="SERVICE[/INDEX]", help="A service, or one instance.", autocompletion=service_names
    ),
]
_HOST = typer.Argument(metavar="HOST", help="As `hosts` lists it.", autocompletion=host_names)
Host = Annotated[str, _HOST]
Hosts = Annotated[list[str], _HOST]
App = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The services of this app.", autocompletion=app_names),
]
OnHost = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Only those on this host.", autocompletion=host_names),
]
OfApp = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Only those of this app.", autocompletion=app_names),
]
InPool = Annotated[str | None, typer.Option(metavar="NAME", help="Only those in this pool.")]
InState = Annotated[
    list[str] | None, typer.Option(metavar="STATE", help="Only those in this state.")
]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the first N.")]
Prune = Annotated[
    bool, typer.Option("--prune", help="Also remove what the files' apps no longer define.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it is done.")]
Timeout = Annotated[
    str, typer.Option(metavar="DURATION", help="How long --wait waits, like 90s or 5m.")
]


def split_instance(target: str) -> tuple[str, int | None]:
    """SERVICE[/INDEX]."""
    name, slash, index = target.partition("/")
    if slash and not re.fullmatch("[0-9]{1,9}", index):
        raise BadInput(f"{target!r} has no index after the slash; write it like {name}/0")
    return name, int(index) if slash else None


def parse_option(option: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(f"--{option}: {error}") from None


_PANEL = "Its job"
_LISTED = 10

PRIORITY_HELP = "high, normal, low, or a number from -20 (first) to 19."
Priority = Annotated[
    str | None, typer.Option(metavar="PRIORITY", help=PRIORITY_HELP, rich_help_panel=_PANEL)
]
Reason = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT", help="Why. rate-limit:N:NAME allows N such at once.", rich_help_panel=_PANEL
    ),
]
After = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ID[:STATE,...]",
        help="Only once this job has ended; by default as done or failed.",
        rich_help_panel=_PANEL,
    ),
]


def job_options(
    priority: str | None, reason: str | None, after: list[str] | None
) -> dict[str, Any] | None:
    """Checked here too, so that a preview refuses what the real thing would."""
    check_reason(reason or "")
    for dependency in after or ():
        parse_dependency(dependency)
    number = None if priority is None else parse_priority(priority)
    given = {"priority": number, "reason": reason, "after": after or None}
    return {name: value for name, value in given.items() if value is not None} or None


def tell_of_jobs(result: Row, options: object, *, format_names: bool) -> None:
    """`listed` is false where the ids have been printed as JSON."""
    jobs = result.get("jobs", [])
    if jobs and format_names:
        print_line(f"Job{'s' * (len(jobs) > 1)}: {format_list(jobs, _LISTED)}")
    elif options and not jobs:
        print_warnings(["this made no job, so --priority, --reason and --after had no effect"])
