"""`secret`: values that services get by name, and that no command prints."""

from __future__ import annotations

import sys
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Sequence
from getpass import getpass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.completion import app_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import DryRun, OfApp
from serviced_sched.cli.output import print_line, print_table, print_warnings, would_be
from serviced_sched.cli.target import (
    AgentTarget,
    Target,
    check_token_sees_app,
    warn_if_filter_is_unknown,
)
from serviced_sched.cli.typer_ext import command_group, no_echo_command_class
from serviced_sched.model.errors import BadInput
from serviced_sched.model.names import DEFAULT_APP, MAX_NAME_LENGTH, check_name
from serviced_sched.model.secret import MAX_SECRET_BYTES, TOO_LARGE
from serviced_sched.model.units import counted

if TYPE_CHECKING:
    from serviced_sched.model.api import RekeyResult, SecretResult, SecretRow

_VALUE_IS_NOT_AN_ARGUMENT = (
    "this takes one name, and the options in --help; "
    "give the value on standard input or with --file, since others can see arguments"
)

_Name = Annotated[
    str, typer.Argument(metavar="[APP.]NAME", help=f"With no app, the app is `{DEFAULT_APP}`.")
]
_App = Annotated[
    str | None, typer.Option(metavar="NAME", help="The app it is for.", autocompletion=app_names)
]


@command("secret list --app shop")
def list_secrets(
    app: OfApp = None,
    *,
    target: Target,
) -> None:
    """List the secrets, and the services that use each."""
    source = target.open()
    check_token_sees_app(source, app)
    rows = [row for row in source.secrets() if app in (None, row["app"])]
    warn_if_filter_is_unknown(source, rows, app=app)
    target.show(rows, _print_secrets)


@command(
    "secret set shop.db-password  # asks for the value",
    "secret set shop.tls-key --file tls.key",
    "secret create shop.db-password",
)
def set_secret(
    name: _Name,
    # Typer's error would quote an extra argument, which may be the value, so this accepts it.
    extra_arguments: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    app: _App = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", help="Holds the value. Default: standard input."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if the agent lacks the stored secrets' key.")
    ] = False,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Store a value, byte for byte, from standard input or a file."""
    if "=" in name or extra_arguments not in (None, [], ["-"]):
        raise BadInput(_VALUE_IS_NOT_AN_ARGUMENT)
    is_app_named = app is not None or "." in name
    app, name = _parse_app_and_name(name, app)
    client = target.connect()
    if not is_app_named:
        _check_no_other_app_has(name, client.secrets())
    value = _read_value(file, f"{app}.{name}")
    row = client.set_secret(app, name, value, force=force, dry_run=dry_run)
    print_warnings(find_encoding_warnings(value))
    target.show(row, lambda row: _print_outcome(row, dry_run))


@command("secret remove shop.db-password")
def remove_secret(
    name: _Name,
    app: _App = None,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Remove a secret that no service uses."""
    app, name = _parse_app_and_name(name, app)
    row = target.connect().remove_secret(app, name, dry_run=dry_run)
    target.show(row, lambda row: _print_outcome(row, dry_run))


@command("secret keygen > secret-key")
def make_key() -> None:
    """Print a new key, for the agents' --secret-key-file."""
    from serviced_sched.security.keyring import new_key

    print_line(new_key())


@command("secret rekey")
def rekey(target: AgentTarget, dry_run: DryRun = False) -> None:
    """Encrypt every secret with the first of the agent's keys."""
    report = target.connect().rekey_secrets(dry_run=dry_run)
    target.show(report, lambda report: _print_rekeyed(report, dry_run))


def find_encoding_warnings(value: bytes) -> Iterator[str]:
    """Yields a warning for each invisible thing that an editor or a shell may have added."""
    if value.startswith(BOM_UTF8):
        yield "the value starts with a byte order mark, which is kept; save it as plain UTF-8"
    if value.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        yield "the value looks like UTF-16, and is kept so; if it is text, save it as UTF-8"
    if value.endswith(b"\n") and value.count(b"\n") == 1:
        yield "the value ends with a newline, which is kept; `printf %s` adds none"


def _parse_app_and_name(text: str, app: str | None) -> tuple[str, str]:
    prefix, dot, name = text.rpartition(".")
    try:
        found = check_name(prefix if dot else DEFAULT_APP if app is None else app), check_name(name)
    except ValueError:  # The message does not quote the text, because it may be the value.
        raise BadInput(
            f"name the secret as NAME or APP.NAME, each up to {MAX_NAME_LENGTH} letters, digits, "
            "- and _, starting with a letter or digit"
        ) from None
    if app not in (None, found[0]):
        raise BadInput(f"{text} is not in app {app}; name the app once, and use no other dot")
    return found


def _check_no_other_app_has(name: str, stored: Sequence[SecretRow]) -> None:
    """Refuses to guess the app, because an overwritten value cannot be restored."""
    apps = [row["app"] for row in stored if row["name"] == name and row["app"] != DEFAULT_APP]
    if apps:
        raise BadInput(
            f"which app's secret is meant? Say {' or '.join(f'{app}.{name}' for app in apps)}, "
            f"or {DEFAULT_APP}.{name} for services that name no app"
        )


def _read_value(file: Path | None, secret: str) -> bytes:
    try:
        if file and str(file) != "-":
            with file.open("rb") as source:
                value = source.read(MAX_SECRET_BYTES + 1)
        elif sys.stdin and sys.stdin.isatty():
            value = getpass(f"Value of {secret}: ").encode(errors="surrogateescape")
        else:
            value = sys.stdin.buffer.read(MAX_SECRET_BYTES + 1) if sys.stdin else b""
    except EOFError:
        value = b""
    except OSError as error:  # The message does not quote the path, because it may be the value.
        where = "the path after --file" if file else "standard input"
        raise BadInput(f"{where} cannot be read: {error.strerror}") from None
    if not value.strip(b"\r\n"):  # `echo` prints only a newline for a variable that is not set.
        raise BadInput("the value is empty; give it on standard input or with --file")
    if len(value) > MAX_SECRET_BYTES:
        raise BadInput(TOO_LARGE)
    return value


def _print_outcome(row: SecretResult, dry_run: bool) -> None:
    print_line(f"Secret {row['app']}.{row['name']} {would_be(dry_run, row['outcome'])}.")
    if row["outcome"] == "changed" and row["services"]:
        print_line(f"Instances keep the old value until `restart {' '.join(row['services'])}`.")


def _print_rekeyed(report: RekeyResult, dry_run: bool) -> None:
    count = counted(report["encrypted"], "secret")
    if dry_run:
        print_line(f"{count} would be encrypted again, with key {report['key_id']}.")
    else:
        print_line(f"Encrypted {count} again. Every secret now has key {report['key_id']}.")


def _print_secrets(rows: Sequence[SecretRow]) -> None:
    def cells(row: SecretRow) -> tuple[object, ...]:
        times = map(tables.local_time, (row["created"], row["updated"]))
        return row["app"], row["name"], *times, row["key_id"], ", ".join(row["services"])

    print_table(("APP", "NAME", "CREATED", "UPDATED", "KEY", "USED BY"), map(cells, rows))


GROUP = command_group(
    "secret",
    "Store values that services get as files or variables.",
    {
        "list": list_secrets,
        "remove": remove_secret,
        "keygen": make_key,
        "rekey": rekey,
    },
)
# A value may start with dashes, as a PEM key does, and "no such option" would print it.
_NoEchoCommand = no_echo_command_class(_VALUE_IS_NOT_AN_ARGUMENT)
GROUP.command("set", cls=_NoEchoCommand)(set_secret)
GROUP.command("create", help="The same as `set`.", cls=_NoEchoCommand)(set_secret)
