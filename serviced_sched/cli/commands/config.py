"""`config`: the settings that hold for the whole cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.connecting import connect, look_at
from serviced_sched.cli.groups import group
from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_table, say, warn_of
from serviced_sched.planning.configuring import SETTINGS, known, written

_NAME = typer.Argument(metavar="NAME", help="A setting.", autocompletion=lambda: list(SETTINGS))


def list_settings(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List every setting, with what it means."""
    show(_settings(server, token_file, ca_file, cluster), output, print_settings)


def get_setting(
    name: Annotated[str | None, _NAME] = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print one setting's bare value or, with no name, list them all."""
    if name is None:
        list_settings(output, cluster, server, token_file, ca_file)
        return
    name = known(name)
    show(
        _settings(server, token_file, ca_file, cluster)[name],
        output,
        lambda value: say(written(value)),
    )


def set_setting(
    name: Annotated[str, _NAME],
    value: Annotated[str, typer.Argument(metavar="VALUE", help="Like yes, 0.05 or 10m.")],
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Change a setting."""
    name = known(name)
    settings = connect(server, token_file, ca_file).configure({name: value})
    show(settings, output, lambda settings: say(f"{name} is {written(settings[name])}"))
    warn_of(settings.get("warnings", ()))


def _settings(
    server: str | None, token_file: Path | None, ca_file: str | None, cluster: Path | None
) -> Any:
    return look_at(server, token_file, ca_file, cluster).settings()


def print_settings(settings: Mapping[str, object]) -> None:
    about = {name: setting.about for name, setting in SETTINGS.items()}  # a newer agent has more
    rows = ((name, written(value), about.get(name)) for name, value in settings.items())
    print_table(("SETTING", "VALUE", "MEANING"), rows)


GROUP = group(
    "config",
    "Show and change the cluster's settings.",
    {"list": list_settings, "get": get_setting, "set": set_setting},
)
