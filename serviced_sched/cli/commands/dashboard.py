"""`dashboard`: prints the link to the dashboard."""

import sys
from typing import Annotated
from urllib.parse import quote

import typer

from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.output import print_line
from serviced_sched.cli.target import Target
from serviced_sched.client.config import ServerAndToken


@command("dashboard")
def dashboard(
    with_token: Annotated[
        bool | None,
        typer.Option(
            "--with-token/--no-token",
            help="Whether the link signs you in. Default: only on a terminal.",
            show_default=False,
        ),
    ] = None,
    *,
    target: Annotated[Target, Only("context", "server", "token_file", "ca_file")],
) -> None:
    """Print a link to the dashboard, which signs in with your token."""
    with target.connect() as client:
        client.whoami()  # This explains a wrong address or token better than a browser would.
    print_line(format_link(ServerAndToken(client.server, client.destination.token), with_token))


def format_link(agent: ServerAndToken, with_token: bool | None = None) -> str:
    """Returns the dashboard's URL. By default it holds the token only on a terminal.

    Other output is likely to go to a log, which others may read. The token is in the URL's
    fragment, which a browser never sends, so it does not reach a proxy's log either.
    """
    signs_in = sys.stdout.isatty() if with_token is None else with_token
    fragment = f"#token={quote(agent.token, safe='')}" if signs_in else ""
    return f"{agent.server}/{fragment}"
