"""`init` and `config`: the settings that apply to the whole cluster."""

from collections.abc import Mapping
from dataclasses import field, make_dataclass
from typing import Annotated, Any

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.store_options import StoreOptions
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.client.config import find_running_up
from serviced_sched.client.destination import is_cluster_chosen
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.operations.setting_values import (
    SETTINGS,
    format_setting,
    parse_setting_name,
    settings_by_name,
    update_settings,
)

_NAME = typer.Argument(metavar="NAME", help="A setting.", autocompletion=lambda: list(SETTINGS))
_METAVARS = {"network-range": "CIDR", "prometheus-url": "URL"}


def _make_setting_flag(name: str, default: object) -> tuple[str, Any, Any]:
    option = typer.Option(
        metavar=_METAVARS.get(name, "yes|no" if isinstance(default, bool) else "N"),
        help=f"{SETTINGS[name].about}. Default: {format_setting(default) or 'none'}.",
        rich_help_panel="Settings",
    )
    return name.replace("-", "_"), Annotated[str | None, option], field(default=None)


# This option group has one flag for each setting.
_SettingFlags: Any = make_dataclass(
    "_SettingFlags",
    [
        _make_setting_flag(name, default)
        for name, default in settings_by_name(DEFAULT_SETTINGS).items()
    ],
)


@command("init --zookeeper zk1:2181 --max-running-jobs 10")
def init(
    store_options: StoreOptions, target: AgentTarget, flags: _SettingFlags, dry_run: DryRun = False
) -> None:
    """Give a new cluster its settings. Later, `config set` changes them.

    If no cluster is named, it uses the environment, then the current context or a running `up`,
    then `up`'s default folder.
    """
    from serviced_sched.cli import direct_store

    texts = {
        parse_setting_name(name): text for name, text in vars(flags).items() if text is not None
    }
    update_settings(DEFAULT_SETTINGS, texts)  # This refuses a bad value before anything is created.
    access, sources = direct_store.choose_access(store_options, target)
    if sources:
        where, settings = direct_store.initialise_zookeeper(sources, texts, dry_run)
    elif access != "folder" and (
        access
        or target.token_file
        or is_cluster_chosen(target.server, target.context)
        or find_running_up()
    ):
        client = target.connect()
        settings = client.init(texts, dry_run=dry_run)
        where = f"at {client.server}"
    else:
        folder = store_options.folder
        where = f"of `up` in {folder}"
        settings = direct_store.initialise_folder(folder, texts, dry_run)
    if not target.is_json:
        print_line(f"The cluster {where} {'would have' if dry_run else 'has'} these settings:")
    target.show(settings, _print_settings)


@command("config list")
def list_settings(target: Target) -> None:
    """List every setting, with what it means."""
    target.show(target.open().settings(), _print_settings)


@command("config get auto-rebalance")
def get_setting(name: Annotated[str | None, _NAME] = None, *, target: Target) -> None:
    """Print one setting's bare value or, with no name, list them all."""
    if name is None:
        target.show(target.open().settings(), _print_settings)
        return
    name = parse_setting_name(name)
    settings: Mapping[str, object] = target.open().settings()
    target.show(settings[name], lambda value: print_line(format_setting(value)))


@command("config set auto-rebalance yes")
def set_setting(
    name: Annotated[str, _NAME],
    value: Annotated[str, typer.Argument(metavar="VALUE", help="Like yes, 0.05 or 10m.")],
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Change a setting."""
    name = parse_setting_name(name)
    result = target.connect().configure({name: value}, dry_run=dry_run)

    def describe(settings: Mapping[str, object]) -> None:
        print_line(f"{name} {'would be' if dry_run else 'is'} {format_setting(settings[name])}")

    target.show(result, describe)
    print_warnings(result.get("warnings", ()))


CONFIG = command_group(
    "config",
    "Show and change the cluster's settings.",
    {"list": list_settings, "get": get_setting, "set": set_setting},
)


def _print_settings(settings: Mapping[str, object]) -> None:
    meanings = {name: setting.about for name, setting in SETTINGS.items()}
    rows = ((name, format_setting(value), meanings.get(name)) for name, value in settings.items())
    print_table(("SETTING", "VALUE", "MEANING"), rows)
