"""`init`: a new cluster's settings, through an agent or straight into its store."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.commands.config import print_settings
from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.connecting import connect
from serviced_sched.cli.options import CaFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import say
from serviced_sched.cli.store_options import Config, DataDir, Root, ZooKeeper, way_named
from serviced_sched.client.locating import named_server, running_up, xdg_folder
from serviced_sched.model.settings import DEFAULT_SETTINGS
from serviced_sched.planning.configuring import SETTINGS, configured, known, values, written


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
    from serviced_sched.cli import first_settings

    texts = {known(name): text for name, text in flags.items() if text is not None}
    configured(DEFAULT_SETTINGS, texts)  # so that a bad value creates nothing
    if (way := way_named(zookeeper, root, config, data_dir, server, ca_file)) == "zookeeper":
        where, settings = first_settings.in_zookeeper(zookeeper, root, config, texts)
    elif not data_dir and (way or token_file or named_server(server) or running_up()):
        client = connect(server, token_file, ca_file)
        where, settings = f"at {client.server}", client.init(texts)
    else:
        folder = Path(data_dir or xdg_folder("XDG_DATA_HOME") / "up").absolute()
        where, settings = f"of `up` in {folder}", first_settings.in_folder(folder, texts)
    if output is Format.table:
        say(f"The cluster {where} has these settings:")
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
