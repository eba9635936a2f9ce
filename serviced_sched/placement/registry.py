"""Finds strategies by name, built-in and third-party alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from serviced_sched.model.errors import did_you_mean

ENTRY_POINT_GROUP = "serviced_sched.strategies"
# A plug-in that calls sys.exit() must not end the leader.
PLUGIN_ERRORS = (Exception, SystemExit)


class StrategyFailure(Exception):
    """A strategy is missing or misbehaved. The message is its service's pending reason."""


@dataclass(frozen=True)
class Strategy:
    """The forms that a strategy offers. docs/strategies.md gives their contracts."""

    select_host: Callable[..., Any] | None = None
    select_hosts: Callable[..., Any] | None = None
    rank: Callable[..., Any] | None = None
    accepts: Callable[..., Any] | None = None
    place: Callable[..., Any] | None = None
    check_options: Callable[..., Any] | None = None
    weighs_affinity: Callable[..., Any] | None = None

    @classmethod
    def of(cls, plugin: object) -> "Strategy":
        """From a module, a class, an instance, or `select_host` itself."""
        if isinstance(plugin, type):
            plugin = plugin()
        forms = (getattr(plugin, form, None) for form in cls.__dataclass_fields__)
        strategy = cls(*(form if callable(form) else None for form in forms))
        if strategy.select_host or strategy.select_hosts or strategy.rank or strategy.place:
            return strategy
        if callable(plugin):
            return cls(select_host=plugin)
        raise TypeError("it has no select_host")


@cache
def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def why_unknown(name: str) -> str | None:
    """None if a strategy of that name is installed."""
    if name in _installed():
        return None
    names = sorted(_installed())
    hint = did_you_mean(name, names) or f"; choose from {', '.join(names)}, or install it"
    return f"no strategy named {name!r} is installed{hint}"


def why_unusable(name: str, options: Mapping[str, str]) -> str | None:
    """None if the strategy is installed and takes these options."""
    if problem := why_unknown(name):
        return f"strategy: {problem}"
    try:
        check = find_strategy(name).check_options
    except StrategyFailure:
        return None  # it leaves its services pending, with the reason
    if not check:
        return f"strategy_options: {name} takes none; remove them" if options else None
    try:
        check(options)
    except PLUGIN_ERRORS as error:
        return f"strategy_options: {error}"
    return None


@cache
def find_strategy(name: str) -> Strategy:
    if problem := why_unknown(name):
        raise StrategyFailure(problem)
    try:
        return Strategy.of(_installed()[name].load())
    except PLUGIN_ERRORS as error:
        raise StrategyFailure(f"strategy {name} failed to load: {error!r}") from error
