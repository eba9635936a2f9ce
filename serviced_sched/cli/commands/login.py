"""`login`: checks a token against a cluster, and stores both as a context."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from getpass import getpass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from serviced_sched.cli.commands.contexts import context_row, warn_of_overrides
from serviced_sched.cli.decorators import Only, command
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line
from serviced_sched.cli.target import Target, check_ca_file
from serviced_sched.client import Client, config, pinning
from serviced_sched.client.contexts import (
    UP,
    Login,
    check_context_name,
    edit_contexts,
    load_contexts,
)
from serviced_sched.client.destination import Destination, is_cluster_ca, open_context
from serviced_sched.model.errors import BadInput, Denied, Unreachable
from serviced_sched.model.limits import SMALL_FILE_SIZE
from serviced_sched.model.names import valid_name

_TIMEOUT = 15.0


@command(
    "login 10.0.0.5 --ca-fingerprint sha256:3f9a...",
    "login a1,a2,a3 --context prod --ca-file ca.pem",
    "login  # gives the current context a new token",
)
def login(
    addresses: Annotated[
        str | None,
        typer.Argument(metavar="ADDR", help="A scheduler, or several with commas."),
    ] = None,
    context: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The name to store it under. Default: the first host."),
    ] = None,
    ca_fingerprint: Annotated[
        str | None,
        typer.Option(metavar="SHA256", help="Fetch the cluster's CA, if it has this fingerprint."),
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option("--insecure/--no-insecure", help="Allow plain HTTP beyond loopback."),
    ] = False,
    *,
    target: Annotated[Target, Only("server", "token_file", "ca_file", "output")],
    dry_run: DryRun = False,
) -> None:
    """Store a cluster's addresses, its CA and your token, for all later commands.

    It asks for the token, unless --token-file or SERVICED_SCHED_TOKEN gives it. It reads standard
    input if that is not a terminal, and with `--token-file -`.
    """
    if addresses is not None and target.server is not None:
        raise BadInput("give the addresses once, either as ADDR or with --server")
    if ca_fingerprint is not None and target.ca_file is not None:
        raise BadInput("give the CA in one way, either with --ca-fingerprint or with --ca-file")
    pins = None if ca_fingerprint is None else pinning.parse_fingerprints(ca_fingerprint)
    name, known = _find_cluster(target.server if addresses is None else addresses, context)
    _check_encrypted(known.servers, insecure)
    if pins:
        ca = pinning.fetch_ca(_https_only(known.servers), pins)[1]
    elif ca_file := check_ca_file(target.ca_file):
        ca = _read_cas(ca_file)
    else:
        ca = known.ca if isinstance(known.ca, str) else _find_ca_with_no_hint(known.servers)
    given = known.context.servers if isinstance(known.context, Login) else known.servers
    new = Login(given, _read_token(target.token_file), ca)
    with Client(Destination(known.servers, new.token, ca), timeout=_TIMEOUT) as client:
        token = client.whoami()
        if is_cluster_ca(ca):
            new = new.updated(*client.directory())
    with edit_contexts(dry_run=dry_run) as saved:
        verb = "is replaced, and is" if name in saved.contexts else "is"
        saved.contexts[name] = new
        saved.use(name)

    def print_result(_: object) -> None:
        who = f"at {client.server} as {token['name']} ({token['role']})"
        if dry_run:
            print_line(f"This would log in {who}, and make {name} the current context.")
            return
        print_line(f"Logged in {who}.")
        print_line(f"Context {name} {verb} now the current one. Try `serviced-sched ps`.")

    row = context_row(saved, name)
    target.show({**row, "token": token["name"], "role": token["role"]}, print_result)
    warn_of_overrides()


def _find_cluster(addresses: str | None, name: str | None) -> tuple[str, Destination]:
    """Returns the context's name, and what is already known of the cluster."""
    saved = load_contexts()
    if addresses is None and name not in saved.contexts:
        addresses = os.environ.get(config.SERVER_VARIABLE) or None
    if addresses is not None:
        urls = config.server_urls(addresses, "https")
        name = check_context_name(_default_name(urls[0]) if name is None else name)
        old = saved.contexts.get(name)
        is_known = isinstance(old, Login) and set(urls) <= set(old.urls)
        return name, Destination(urls, ca=old.ca if is_known and isinstance(old, Login) else None)
    if name is None:
        name = os.environ.get(config.CONTEXT_VARIABLE, "").strip() or saved.current
    if name in ("", UP):
        raise BadInput("give a scheduler's address, as in `serviced-sched login 10.0.0.5`")
    known = open_context(saved, name, token="unused")  # The stored one may be damaged.
    # A host's own context stays as it is, and the user gets another beside it.
    return name if isinstance(known.context, Login) else _default_name(known.servers[0]), known


def _default_name(url: str) -> str:
    parts = urlsplit(url)
    port = "" if parts.port in (None, config.DEFAULT_PORT) else f"-{parts.port}"
    return valid_name(f"{parts.hostname}{port}", dots=True)


def _check_encrypted(servers: Sequence[str], insecure: bool) -> None:
    from serviced_sched.model.endpoints import is_loopback

    for url in map(urlsplit, servers):
        if url.scheme == "http" and not is_loopback(url.hostname or "") and not insecure:
            raise BadInput(
                f"the token would cross the network in clear text, to {url.geturl()}; use https, "
                "or pass --insecure on a network that you trust"
            )


def _https_only(servers: Sequence[str]) -> Sequence[str]:
    if not all(server.startswith("https:") for server in servers):
        raise BadInput("a CA does not go with http://; write the addresses with no scheme")
    return servers


def _read_cas(path: Path) -> str:
    try:
        return "".join(pinning.split_certificates(config.read_text(path).encode()).values())
    except ValueError:
        raise BadInput(
            f"{path}: holds no readable certificate; give a PEM file, with a BEGIN CERTIFICATE line"
        ) from None


def _find_ca_with_no_hint(servers: Sequence[str]) -> str:
    """Returns nothing if the system's CAs will do, or else a CA that the user has confirmed."""
    try:
        with Client(Destination(tuple(servers)), timeout=_TIMEOUT) as client, suppress(Denied):
            client.whoami()  # This has no token, so a refusal shows that an agent was verified.
        return ""
    except Unreachable as error:
        try:
            fingerprint, ca = pinning.fetch_ca(_https_only(servers), None)
        except (BadInput, Unreachable):
            raise error from None
    where = "an administrator gets from `serviced-sched context list`"
    if not sys.stdin.isatty():
        raise BadInput(
            f"the cluster has its own CA, which is not trusted yet; pass --ca-file, or pass "
            f"--ca-fingerprint with the fingerprint that {where}"
        )
    typer.echo(f"The cluster's CA has the fingerprint\n  {fingerprint}", err=True)
    if not typer.confirm(f"Is that the one that {where}?", err=True):
        raise Denied("the CA was not trusted, so no token was sent")
    return ca


def _read_token(path: Path | None) -> str:
    if path and str(path) != "-":
        return config.read_token(path)
    if not path and (token := config.token_in_environment()):
        return token
    if sys.stdin.isatty():
        try:
            text = getpass("Token: ")
        except EOFError:
            text = ""
    else:
        data = sys.stdin.buffer.read(SMALL_FILE_SIZE.most + 1)
        SMALL_FILE_SIZE.check(len(data), "standard input")
        text = data.decode("utf-8-sig", "replace")
    if not text.strip():
        raise BadInput("no token was given; an administrator makes one with `token create`")
    return config.check_token_text(text, "the token")
