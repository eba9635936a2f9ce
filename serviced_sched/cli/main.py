"""The `serviced-sched` command: its own options, and the exit status of each kind of failure."""

import io
import os
import sys
from typing import Annotated

import typer

from serviced_sched import __version__
from serviced_sched.cli import completion
from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.output import print_message
from serviced_sched.cli.registry import LazyCommands
from serviced_sched.cli.target import Target
from serviced_sched.cli.typer_ext import pass_to_subcommand, root_group_class
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Stale

_CLOSED_PIPE = 141  # A shell reports this status for a program that SIGPIPE ended.


app = typer.Typer(
    name="serviced-sched",
    cls=root_group_class(LazyCommands),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 yes; 1 no (pending, stale, timed out, or a check failed); "
    "2 bad input; 3 unreachable or denied.",
)


def _show_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:  # Parsing is resilient during shell completion.
        print(f"serviced-sched {__version__}")
        raise typer.Exit


@app.callback()
@command()
def _root(
    invocation: typer.Context,
    target: Annotated[
        Target, Only("context", "server", "token_file", "ca_file", "cluster", "output")
    ],
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Decides which host runs each instance of a service, starts it there, and keeps it running."""
    pass_to_subcommand(invocation, target, invocation.invoked_subcommand or "")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.update(completion.rejoin_bash_words(os.environ))
    try:
        app(prog_name="serviced-sched")
    except SchedulerError as error:
        for problem in error.problems if isinstance(error, BadInput) else [error]:
            print_message("error", str(problem))
        sys.exit(_exit_status(error))
    except SystemExit as exit:
        if isinstance(exit.__context__, BrokenPipeError):  # Typer's status 1 would mean "no".
            sys.exit(_CLOSED_PIPE)
        raise
    except OSError as error:  # For example, stdout is a file on a full disk.
        print_message("error", str(error))
        os._exit(2)  # A normal exit would try the same write again.


def _exit_status(error: SchedulerError) -> int:
    if isinstance(error, BadInput):
        return 2
    return 1 if isinstance(error, Stale | Blocked) else 3
