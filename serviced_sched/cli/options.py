"""The arguments, options and option groups that several commands share.

The five options that nearly every command takes are in `target.py`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from serviced_sched.cli.completion import app_names, host_names, service_names
from serviced_sched.cli.output import print_line, print_warnings
from serviced_sched.cli.target import Target
from serviced_sched.client.connection import without_none
from serviced_sched.model.errors import BadInput
from serviced_sched.model.job import check_reason, parse_dependency, parse_priority
from serviced_sched.model.units import format_list, parse_duration, parse_size

if TYPE_CHECKING:
    from serviced_sched.formats.compose.project import ComposeOptions

T = TypeVar("T")

DEFAULT_TIMEOUT = "10m"
_MIN_BANDWIDTH = 64 * 1024

Bandwidth = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most data to copy in a second, like 50M (bytes)."),
]


Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE",
        help="Definition, Compose or serviced files, or their folders; - is standard input.",
    ),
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
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new output.")]
Tail = Annotated[
    int | None,
    typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines of each log."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")]


PRIORITY_HELP = "high, normal, low, or a number from -20 (first) to 19."


_JOB_PANEL = "Its job"
_MAX_JOBS_LISTED = 10


@dataclass
class WaitOptions:
    """--wait and --timeout."""

    wait: Annotated[bool, typer.Option("--wait", help="Show progress until it is done.")] = False
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long --wait waits, like 90s or 5m.")
    ] = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        # A bad timeout must fail before the command changes anything.
        self.seconds = parse_option("timeout", parse_duration, self.timeout)


@dataclass
class JobOptions:
    """The options of a command that creates jobs. `request` is the API's `job` field, or None."""

    priority: Annotated[
        str | None, typer.Option(metavar="PRIORITY", help=PRIORITY_HELP, rich_help_panel=_JOB_PANEL)
    ] = None
    reason: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Why. rate-limit:N:NAME lets N jobs with that reason run at once.",
            rich_help_panel=_JOB_PANEL,
        ),
    ] = None
    after: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID[:STATE,...]",
            help="Start only after this job has ended; by default as done or failed.",
            rich_help_panel=_JOB_PANEL,
        ),
    ] = None

    def __post_init__(self) -> None:
        # The agent checks these too. Checking here makes a dry run refuse the same mistakes.
        check_reason(self.reason or "")
        for dependency in self.after or ():
            parse_dependency(dependency)
        priority = None if self.priority is None else parse_priority(self.priority)
        self.request = (
            without_none(priority=priority, reason=self.reason, after=self.after or None) or None
        )


@dataclass
class ComposeFlags:
    """The options for reading Compose files."""

    app: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The app of Compose files. Default: COMPOSE_PROJECT_NAME, `name:`, or the folder.",
            autocompletion=app_names,
        ),
    ] = None
    profile: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A Compose profile. Default: COMPOSE_PROFILES."),
    ] = None
    env_file: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Variables for Compose files. Default: .env."),
    ] = None

    def to_options(self) -> "ComposeOptions":
        from serviced_sched.formats.compose.project import ComposeOptions

        return ComposeOptions(self.app, tuple(self.profile or ()), tuple(self.env_file or ()))


def split_instance(text: str) -> tuple[str, int | None]:
    """Splits SERVICE[/INDEX] into the service's name and the index, if there is one."""
    name, slash, index = text.partition("/")
    if slash and not re.fullmatch("[0-9]{1,9}", index):
        raise BadInput(f"{text!r} has no index after the slash; write it like {name}/0")
    return name, int(index) if slash else None


def parse_bandwidth(text: str | None) -> int:
    """Returns the bytes a second, or 0 for no limit."""
    if text is None:
        return 0
    bandwidth = parse_option("bandwidth", parse_size, text.removesuffix("/s"))
    if bandwidth < _MIN_BANDWIDTH:  # A bare number is most likely meant as megabytes.
        raise BadInput(f"--bandwidth: {text!r} is below 64K; give bytes a second, like 50M")
    return bandwidth


def parse_option(option: str, parse: Callable[[str], T], text: str) -> T:
    """Parses an option's value, and names the option in the error if the value is bad."""
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(f"--{option}: {error}") from None


def report_created_jobs(ids: Sequence[str], options: JobOptions, target: Target) -> None:
    """Prints the new jobs' ids, unless the JSON has them. Warns if job options had no effect."""
    if ids and not target.is_json:
        label = "Jobs" if len(ids) > 1 else "Job"
        print_line(f"{label}: {format_list(ids, _MAX_JOBS_LISTED)}")
    elif options.request and not ids:
        print_warnings(["this made no job, so --priority, --reason and --after had no effect"])
