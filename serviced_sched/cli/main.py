"""The `serviced-sched` command: its common options, and the exit status of each kind of failure."""

import io
import os
import sys
from typing import Annotated, Any

import typer

from serviced_sched import __version__
from serviced_sched.cli import completion
from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_message
from serviced_sched.cli.plain_values import take_plain_values
from serviced_sched.cli.registry import Catalogue
from serviced_sched.cli.typer_ext import PlainErrors, hand_down, use_own_help
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Stale

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _Root(PlainErrors):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = Catalogue()  # type: ignore[assignment]  # none is ever added
        take_plain_values(self)
        use_own_help(self)


app = typer.Typer(
    name="serviced-sched",
    cls=_Root,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 yes; 1 no (pending, stale, timed out, or a check failed); "
    "2 bad input; 3 unreachable or denied.",
)


def _show_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:  # as it is while completing
        print(f"serviced-sched {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    context: typer.Context,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    cluster: ClusterFile = None,
    output: Output = Format.table,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Decides which host runs each instance of a service, starts it there, and keeps it so."""
    hand_down(context, server, token_file, ca_file, cluster, output)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.update(completion.rejoin_bash_words(os.environ))
    try:
        app(prog_name="serviced-sched")
    except SchedulerError as error:
        for problem in error.problems if isinstance(error, BadInput) else [error]:
            print_message("error", str(problem))
        sys.exit(
            2 if isinstance(error, BadInput) else 1 if isinstance(error, Stale | Blocked) else 3
        )
    except SystemExit as exit:
        if isinstance(exit.__context__, BrokenPipeError):  # Typer's 1 would read as "no"
            sys.exit(_CLOSED_PIPE)
        raise
    except OSError as error:  # such as a full disk behind stdout
        print_message("error", str(error))
        os._exit(2)  # a normal exit would try the same write again
