"""Lists every command and its module. Only the module of the command that runs is imported."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from serviced_sched.cli.typer_ext import build_command, help_of

# Each panel of the help lists its commands as MODULE:ATTRIBUTE, which is a function or a group.
_PANELS = {
    "Run a cluster": {
        "init": "commands.settings:init",
        "up": "commands.up:up",
        "bootstrap": "setup.commands:bootstrap",
        "join": "setup.commands:join",
        "leave": "setup.commands:leave",
        "agent": "commands.agent:agent",
        "join-token": "commands.identities:JOIN_TOKEN",
        "ca": "commands.identities:CA",
        "doctor": "doctor.command:doctor",
        "network": "commands.network:GROUP",
        "backup": "commands.backup:backup",
        "restore": "commands.backup:restore",
        "recover": "commands.recover:recover",
        "config": "commands.settings:CONFIG",
        "kubernetes": "kubernetes.command:GROUP",
    },
    "Define services": {
        "plan": "commands.definitions:plan",
        "apply": "commands.definitions:apply",
        "convert": "commands.definitions:convert",
        "schema": "commands.definitions:schema",
    },
    "Control services": {
        "scale": "commands.services:scale",
        "start": "commands.services:start",
        "stop": "commands.services:stop",
        "pause": "commands.services:pause",
        "restart": "commands.services:restart",
        "hold": "commands.services:hold",
        "release": "commands.services:release",
        "remove": "commands.services:remove",
        "history": "commands.services:history",
        "rollback": "commands.services:rollback",
        "images": "commands.images:images",
        "runs": "commands.runs:GROUP",
        "volume": "commands.volumes:GROUP",
    },
    "Move work": {
        "cordon": "commands.hosts:cordon",
        "uncordon": "commands.hosts:uncordon",
        "drain": "commands.hosts:drain",
        "remove-host": "commands.hosts:remove_host",
        "reschedule": "commands.hosts:reschedule",
        "declare-dead": "commands.hosts:declare_dead",
        "score": "commands.rebalance:score",
        "rebalance": "commands.rebalance:rebalance",
        "jobs": "commands.jobs:GROUP",
        "brake": "commands.hosts:BRAKE",
    },
    "Look": {
        "ps": "commands.reports:ps",
        "explain": "commands.explain:explain",
        "services": "commands.reports:services",
        "hosts": "commands.reports:hosts",
        "stats": "commands.stats:stats",
        "recommend": "commands.recommend:recommend",
        "status": "commands.reports:status",
        "dashboard": "commands.dashboard:dashboard",
        "snapshot": "commands.reports:snapshot",
        "check": "commands.redundancy:check",
        "capacity": "commands.redundancy:capacity",
        "logs": "commands.logs:logs",
        "events": "commands.events:events",
    },
    "Debug": {
        "exec": "commands.debug:exec_command",
        "run": "commands.debug:run",
        "port-forward": "commands.debug:port_forward",
    },
    "Share a cluster": {
        "login": "commands.login:login",
        "logout": "commands.contexts:logout",
        "context": "commands.contexts:GROUP",
        "token": "commands.tokens:GROUP",
        "grant": "commands.grants:GROUP",
        "secret": "commands.secrets:GROUP",
        "schedule": "commands.schedules:GROUP",
    },
}
_PANEL_OF = {name: panel for panel, commands in _PANELS.items() for name in commands}


class LazyCommands(Mapping[str, Any]):
    """The root command's table of commands.

    It knows every name, and loads a command on first use.
    """

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(_PANEL_OF)

    def __len__(self) -> int:
        return len(_PANEL_OF)

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = build_command(name, _definition(name), _PANEL_OF[name])
        return self._loaded[name]

    def descriptions(self) -> Iterator[tuple[str, str, str]]:
        """Yields each command's panel, name and help. Building them all would be much slower."""
        for name, panel in _PANEL_OF.items():
            yield panel, name, help_of(_definition(name))


def _definition(name: str) -> Any:
    module, _, attribute = _PANELS[_PANEL_OF[name]][name].partition(":")
    return getattr(import_module(f"{__package__}.{module}"), attribute)
