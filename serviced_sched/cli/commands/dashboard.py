"""`dashboard`: the link to it."""

import sys
from typing import Annotated
from urllib.parse import quote

import typer

from serviced_sched.cli.options import CaFile, Server, TokenFile
from serviced_sched.cli.output import print_line
from serviced_sched.cli.target import check_ca_file
from serviced_sched.client import Client
from serviced_sched.client.config import ServerAndToken, find_agent, read_token


def dashboard(
    with_token: Annotated[
        bool | None,
        typer.Option(
            "--with-token/--no-token",
            help="Whether the link signs you in. Default: only on a terminal.",
            show_default=False,
        ),
    ] = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print a link to the dashboard, which signs in with your token."""
    authority = check_ca_file(ca_file)
    token = read_token(token_file) if token_file else None
    with Client(server, token, ca_file=authority) as client:
        client.whoami()  # a wrong address or token is better explained here than by a browser
    print_line(format_link(find_agent(server, token, authority), with_token))


def format_link(target: ServerAndToken, with_token: bool | None = None) -> str:
    """Output that is not a terminal's is likely to be a log, which others may read.

    A browser sends no fragment to a server, so the token reaches no proxy's log either.
    """
    signs_in = sys.stdout.isatty() if with_token is None else with_token
    return f"{target.server}/" + f"#token={quote(target.token, safe='')}" * signs_in
