"""`config`: the settings that hold for the whole cluster.

`init`: a new cluster's settings, through an agent or straight into its store.
"""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.store_options import Config, DataDir, Root, ZooKeeper, choose_store_access
from serviced_sched.cli.target import connect, look_at
from serviced_sched.cli.typer_ext import group
from serviced_sched.client.config import find_named_server, find_running_up, xdg_folder
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.operations.setting_values import SETTINGS, configured, known, values, written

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
        lambda value: print_line(written(value)),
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
    show(settings, output, lambda settings: print_line(f"{name} is {written(settings[name])}"))
    print_warnings(settings.get("warnings", ()))


def _settings(
    server: str | None, token_file: Path | None, ca_file: str | None, cluster: Path | None
) -> Any:
    return look_at(server, token_file, ca_file, cluster).settings()


def print_settings(settings: Mapping[str, object]) -> None:
    about = {name: setting.about for name, setting in SETTINGS.items()}  # a newer agent has more
    rows = ((name, written(value), about.get(name)) for name, value in settings.items())
    print_table(("SETTING", "VALUE", "MEANING"), rows)


CONFIG = group(
    "config",
    "Show and change the cluster's settings.",
    {"list": list_settings, "get": get_setting, "set": set_setting},
)


def init(
    zookeeper: ZooKeeper = None,
    root: Root = None,
    config: Config = None,
    data_dir: DataDir = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    **flags: str | None,
) -> None:
    """Give a new cluster its settings. Later, `config set` changes them.

    Unless told where, it goes by the environment, then a running `up`, then `up`'s default folder.
    """
    from serviced_sched.cli import direct_store

    texts = {known(name): text for name, text in flags.items() if text is not None}
    configured(DEFAULT_SETTINGS, texts)  # so that a bad value creates nothing
    if (
        way := choose_store_access(zookeeper, root, config, data_dir, server, ca_file)
    ) == "zookeeper":
        where, settings = direct_store.initialise_zookeeper(zookeeper, root, config, texts)
    elif not data_dir and (way or token_file or find_named_server(server) or find_running_up()):
        client = connect(server, token_file, ca_file)
        where, settings = f"at {client.server}", client.init(texts)
    else:
        folder = Path(data_dir or xdg_folder("XDG_DATA_HOME") / "up").absolute()
        where, settings = f"of `up` in {folder}", direct_store.initialise_folder(folder, texts)
    if output is Format.table:
        print_line(f"The cluster {where} has these settings:")
    show(settings, output, print_settings)


def _flag(name: str, default: Any) -> inspect.Parameter:
    option = typer.Option(
        metavar={bool: "yes|no", str: "CIDR"}.get(type(default), "N"),
        help=f"{SETTINGS[name].about}. Default: {written(default)}.",
        rich_help_panel="Settings",
    )
    kind, annotation = inspect.Parameter.KEYWORD_ONLY, Annotated[str | None, option]
    return inspect.Parameter(name.replace("-", "_"), kind, default=None, annotation=annotation)


# Typer reads the signature, in which each setting takes the place of `**flags`.
init.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *list(inspect.signature(init).parameters.values())[:-1],
        *(_flag(name, default) for name, default in values(DEFAULT_SETTINGS).items()),
    ]
)
