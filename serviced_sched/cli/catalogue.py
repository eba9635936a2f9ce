"""Every subcommand, by the module that holds it. Only the one that is asked for is imported."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import typer

from serviced_sched.cli.plain_values import take_plain_values
from serviced_sched.cli.usage import use_own_help

# By panel of the help, then by name: MODULE:ATTRIBUTE, which is a function or a group.
_PANELS = {
    "Run a cluster": {
        "init": "init:init",
        "up": "up:up",
        "agent": "agent:agent",
        "doctor": "doctor.command:doctor",
        "network": "network:GROUP",
        "backup": "backup:backup",
        "restore": "backup:restore",
        "config": "config:GROUP",
    },
    "Define services": {
        "plan": "definitions:plan",
        "apply": "definitions:apply",
        "convert": "definitions:convert",
        "schema": "definitions:schema",
    },
    "Control services": {
        "scale": "lifecycle:scale",
        "start": "lifecycle:start",
        "stop": "lifecycle:stop",
        "pause": "lifecycle:pause",
        "restart": "lifecycle:restart",
        "hold": "lifecycle:hold",
        "release": "lifecycle:release",
        "remove": "lifecycle:remove",
        "history": "versions:history",
        "rollback": "versions:rollback",
        "volume": "volumes:GROUP",
    },
    "Move work": {
        "cordon": "maintenance:cordon",
        "uncordon": "maintenance:uncordon",
        "drain": "maintenance:drain",
        "remove-host": "maintenance:remove_host",
        "reschedule": "maintenance:reschedule",
        "declare-dead": "brake:declare_dead",
        "score": "balancing:score",
        "rebalance": "balancing:rebalance",
        "jobs": "jobs:GROUP",
        "brake": "brake:GROUP",
    },
    "Look": {
        "ps": "reports:ps",
        "explain": "explain:explain",
        "services": "reports:services",
        "hosts": "reports:hosts",
        "status": "reports:status",
        "dashboard": "dashboard:dashboard",
        "snapshot": "reports:snapshot",
        "check": "redundancy:check",
        "capacity": "redundancy:capacity",
        "logs": "streams:logs",
        "events": "streams:events",
    },
    "Share a cluster": {
        "token": "tokens:GROUP",
        "grant": "grants:GROUP",
        "secret": "secrets:GROUP",
        "schedule": "schedules:GROUP",
    },
}
_PANEL_OF = {name: panel for panel, commands in _PANELS.items() for name in commands}


class Catalogue(Mapping[str, Any]):
    """Stands in for a group's table of commands, so that help and suggestions see them all."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(_PANEL_OF)

    def __len__(self) -> int:
        return len(_PANEL_OF)

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = _load(name, _PANEL_OF[name])
        return self._loaded[name]


def _load(name: str, panel: str) -> Any:
    module, _, attribute = _PANELS[panel][name].partition(":")
    found = getattr(import_module(f"{__package__}.commands.{module}"), attribute)
    holder = typer.Typer(add_completion=False)
    if isinstance(found, typer.Typer):
        holder.add_typer(found, name=name, rich_help_panel=panel)
    else:
        holder.command(name, rich_help_panel=panel)(found)
    command = typer.main.get_group(holder).commands[name]
    _prepare(command)
    return command


def _prepare(command: Any) -> None:
    take_plain_values(command)
    use_own_help(command)
    for subcommand in getattr(command, "commands", {}).values():
        _prepare(subcommand)
