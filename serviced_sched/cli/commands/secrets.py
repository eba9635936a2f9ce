"""`secret`: values that services get by name, and that no command prints."""

import sys
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from getpass import getpass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from serviced_sched.cli import tables
from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.completion import app_names
from serviced_sched.cli.options import CaFile, ClusterFile, Format, OfApp, Output, Server, TokenFile
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.target import check_in_sight, connect, look_at, warn_of_unknown
from serviced_sched.cli.typer_ext import group
from serviced_sched.model.errors import BadInput
from serviced_sched.model.names import DEFAULT_APP, MAX_NAME_LENGTH, check_name
from serviced_sched.model.secret import MAX_SECRET_BYTES, TOO_LARGE
from serviced_sched.model.units import counted

_NO_ARGUMENT = (
    "this takes one name, and the options in --help; "
    "give the value on standard input or with --file, since others can see arguments"
)

_Name = Annotated[
    str, typer.Argument(metavar="[APP.]NAME", help=f"With no app, the app is `{DEFAULT_APP}`.")
]
_App = Annotated[
    str | None, typer.Option(metavar="NAME", help="The app it is for.", autocompletion=app_names)
]


class _Discreet(TyperCommand):
    """A value may start with dashes, as a PEM key does, and "no such option" would repeat it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if type(error).__name__ == "NoSuchOption":  # Typer does not export it
                raise BadInput(_NO_ARGUMENT) from None
            raise


def list_secrets(
    app: OfApp = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List the secrets, and the services that use each."""
    source = look_at(server, token_file, ca_file, cluster)
    check_in_sight(source, app)
    rows = [row for row in source.secrets() if app in (None, row["app"])]
    warn_of_unknown(source, rows, app=app)
    show(rows, output, _print_secrets)


def set_secret(
    name: _Name,
    # Taken only so that the refusal does not repeat it.
    stray: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    app: _App = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", help="Holds the value. Default: standard input."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if the agent lacks the stored secrets' key.")
    ] = False,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Store a value, byte for byte, from standard input or a file."""
    if "=" in name or stray not in (None, [], ["-"]):
        raise BadInput(_NO_ARGUMENT)
    names_app = app is not None or "." in name
    app, name = _app_and_name(name, app)
    client = connect(server, token_file, ca_file)
    if not names_app:
        _check_no_other_app_has(name, client.secrets())
    value = _read_value(file, f"{app}.{name}")
    row = client.set_secret(app, name, value, force=force)
    print_warnings(find_encoding_warnings(value))
    show(row, output, _print_outcome)


def remove_secret(
    name: _Name,
    app: _App = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Remove a secret that no service uses."""
    app, name = _app_and_name(name, app)
    show(connect(server, token_file, ca_file).remove_secret(app, name), output, _print_outcome)


def make_key() -> None:
    """Print a new key, for the agents' --secret-key-file."""
    from serviced_sched.security.keyring import new_key

    print_line(new_key())


def rekey(
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Encrypt every secret with the first of the agent's keys."""
    show(connect(server, token_file, ca_file).rekey_secrets(), output, _print_rekeyed)


def find_encoding_warnings(value: bytes) -> Iterator[str]:
    """What editors and shells add to a value unseen."""
    if value.startswith(BOM_UTF8):
        yield "the value starts with a byte order mark, which is kept; save it as plain UTF-8"
    if value.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        yield "the value looks like UTF-16, and is kept so; if it is text, save it as UTF-8"
    if value.endswith(b"\n") and value.count(b"\n") == 1:
        yield "the value ends with a newline, which is kept; `printf %s` adds none"


def _app_and_name(text: str, app: str | None) -> tuple[str, str]:
    prefix, dot, name = text.rpartition(".")
    try:
        found = check_name(prefix if dot else DEFAULT_APP if app is None else app), check_name(name)
    except ValueError:  # it is not quoted, as it may be the value
        raise BadInput(
            f"name the secret as NAME or APP.NAME, each up to {MAX_NAME_LENGTH} letters, digits, "
            "- and _, starting with a letter or digit"
        ) from None
    if app not in (None, found[0]):
        raise BadInput(f"{text} is not in app {app}; name the app once, and use no other dot")
    return found


def _check_no_other_app_has(name: str, stored: Any) -> None:
    """It asks, and does not guess, because an overwritten value cannot be brought back."""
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
    except OSError as error:  # the path is not quoted, as it may be the value
        where = "the path after --file" if file else "standard input"
        raise BadInput(f"{where} cannot be read: {error.strerror}") from None
    if not value.strip(b"\r\n"):  # as `echo` gives for a variable that is not set
        raise BadInput("the value is empty; give it on standard input or with --file")
    if len(value) > MAX_SECRET_BYTES:
        raise BadInput(TOO_LARGE)
    return value


def _print_outcome(row: Any) -> None:
    print_line(f"Secret {row['app']}.{row['name']} {row['outcome']}.")
    if row["outcome"] == "changed" and row["services"]:
        print_line(f"Instances keep the old value until `restart {' '.join(row['services'])}`.")


def _print_rekeyed(report: Any) -> None:
    count = counted(report["encrypted"], "secret")
    print_line(f"Encrypted {count} anew. Every secret now has key {report['key_id']}.")


def _print_secrets(rows: Any) -> None:
    def cells(row: Any) -> tuple[object, ...]:
        times = (tables.local_time(row[key]) for key in ("created", "updated"))
        return row["app"], row["name"], *times, row["key_id"], ", ".join(row["services"])

    print_table(("APP", "NAME", "CREATED", "UPDATED", "KEY", "USED BY"), map(cells, rows))


GROUP = group(
    "secret",
    "Store values that services get as files or variables.",
    {
        "list": list_secrets,
        "remove": remove_secret,
        "keygen": make_key,
        "rekey": rekey,
    },
)
GROUP.command("set", cls=_Discreet)(set_secret)
GROUP.command("create", help="The same as `set`.", cls=_Discreet)(set_secret)
