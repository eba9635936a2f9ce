"""`init`: a new cluster's settings, through an agent or straight into its store."""

import inspect
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.agent import DEFAULT_ROOT
from serviced_sched.cli.config import print_settings
from serviced_sched.cli.connecting import connect
from serviced_sched.cli.options import Format, Output, Server, TokenFile
from serviced_sched.cli.output import say
from serviced_sched.cli.reports import show
from serviced_sched.client.locating import named_server, running_up, xdg_folder
from serviced_sched.model.errors import BadInput
from serviced_sched.model.settings import DEFAULT_SETTINGS
from serviced_sched.planning.configuring import SETTINGS, configured, known, values, written

_AGENT_VARIABLES = ("SERVICED_SCHED_ZOOKEEPER", "SERVICED_SCHED_CONFIG")


def init(
    zookeeper: Annotated[
        str | None, typer.Option(metavar="HOSTS", help="The ensemble; no agent need run yet.")
    ] = None,
    root: Annotated[
        str | None, typer.Option(metavar="PATH", help=f"In ZooKeeper. Default: {DEFAULT_ROOT}.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An agent's file, which names the ensemble.")
    ] = None,
    data_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="The one that `up` will be given.")
    ] = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    **flags: str | None,
) -> None:
    """Give a new cluster its settings. Later, `config set` changes them.

    Unless told where, it goes by the environment, then a running `up`, then `up`'s default folder.
    """
    from serviced_sched.cli import first_settings

    texts = {known(name): text for name, text in flags.items() if text is not None}
    configured(DEFAULT_SETTINGS, texts)  # so that a bad value creates nothing
    named = {"--zookeeper": zookeeper, "--root": root, "--data-dir": data_dir, "--server": server}
    for option in (option for option, text in named.items() if text == ""):
        raise BadInput(f"{option} is empty; give it a value, or leave it out")
    ways = [bool(zookeeper or root or config), bool(data_dir), bool(server)]
    if sum(ways) > 1:
        raise BadInput(
            "name the cluster in one way: --zookeeper, --config, --data-dir (for `up`) or --server"
        )
    if ways[0] or (not any(ways) and any(map(os.environ.get, _AGENT_VARIABLES))):
        where, settings = first_settings.in_zookeeper(zookeeper, root, config, texts)
    elif not data_dir and (token_file or named_server(server) or running_up()):
        client = connect(server, token_file)
        where, settings = f"at {client.server}", client.init(texts)
    else:
        folder = Path(data_dir or xdg_folder("XDG_DATA_HOME") / "up").absolute()
        where, settings = f"of `up` in {folder}", first_settings.in_folder(folder, texts)
    if output is Format.table:
        say(f"The cluster {where} has these settings:")
    show(settings, output, print_settings)


def _flag(name: str, default: Any) -> inspect.Parameter:
    option = typer.Option(
        metavar="yes|no" if isinstance(default, bool) else "N",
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
