"""Finds built-in and third-party strategies by name, and reads what they declare."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, get_args

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot

ENTRY_POINT_GROUP = "serviced_sched.strategies"
# A plug-in that calls sys.exit() must not end the leader.
PLUGIN_ERRORS = (Exception, SystemExit)

Objective = Literal["spread", "pack"]
Separation = Literal["none", "prefer", "require"]
_ALLOWED_VALUES = {
    "objective": get_args(Objective),
    "separation": get_args(Separation),
    "accepts_any_host": (True, False),
    "uses_estimates": (True, False),
}


class StrategyFailure(Exception):
    """A strategy is missing or has failed. The message becomes its service's pending reason."""


class _BadAttribute(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class StrategyTraits:
    """What a strategy declares about itself. The defaults assume nothing about it."""

    objective: Objective | None = None
    separation: Separation = "none"
    accepts_any_host: bool = False
    uses_estimates: bool = False

    @classmethod
    def of(cls, plugin: object) -> "StrategyTraits":
        declared: dict[str, Any] = {}
        for name, allowed in _ALLOWED_VALUES.items():
            value = getattr(plugin, name, None)
            # A plug-in may have a helper function of its own that is called `objective`.
            if value is None or callable(value):
                continue
            if not isinstance(value, type(allowed[0])) or value not in allowed:
                choices = " or ".join(map(repr, allowed))
                raise _BadAttribute(f"{name} = {value!r}; set it to {choices}, or remove it")
            declared[name] = value
        return cls(**declared)


@dataclass(frozen=True)
class Strategy:
    """The functions that a strategy offers. docs/strategies.md gives their contracts."""

    select_host: Callable[..., Any] | None = None
    select_hosts: Callable[..., Any] | None = None
    rank: Callable[..., Any] | None = None
    accepts: Callable[..., Any] | None = None
    place: Callable[..., Any] | None = None
    check_options: Callable[..., Any] | None = None
    weighs_affinity: Callable[..., Any] | None = None
    traits: StrategyTraits = StrategyTraits()

    @classmethod
    def of(cls, plugin: object) -> "Strategy":
        """Reads a plug-in, which is a module, a class, an instance, or `select_host` itself."""
        if isinstance(plugin, type):
            plugin = plugin()
        traits = StrategyTraits.of(plugin)
        names = cls.__dataclass_fields__.keys() - {"traits"}
        functions: dict[str, Any] = {
            name: function for name in names if callable(function := getattr(plugin, name, None))
        }
        strategy = cls(**functions, traits=traits)
        if strategy.select_host or strategy.select_hosts or strategy.rank or strategy.place:
            return strategy
        if callable(plugin):
            return cls(select_host=plugin, traits=traits)
        raise TypeError("it has no select_host")


@cache
def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def why_unknown(name: str) -> str | None:
    """Says that no strategy has this name, or returns None if one is installed."""
    if name in _installed():
        return None
    names = sorted(_installed())
    hint = did_you_mean(name, names) or f"; choose from {', '.join(names)}, or install it"
    return f"no strategy named {name!r} is installed{hint}"


def why_unusable(name: str, options: Mapping[str, str]) -> str | None:
    """Says why the strategy cannot be used with these options, or returns None if it can."""
    if problem := why_unknown(name):
        return f"strategy: {problem}"
    try:
        check = find_strategy(name).check_options
    except StrategyFailure:
        return None  # Its services stay pending, and their reason reports the failure.
    if not check:
        return f"strategy_options: {name} takes none; remove them" if options else None
    try:
        check(options)
    except PLUGIN_ERRORS as error:
        return f"strategy_options: {error}"
    return None


@cache
def find_strategy(name: str) -> Strategy:
    """Loads a strategy. Raises `StrategyFailure` if it is missing or broken."""
    if problem := why_unknown(name):
        raise StrategyFailure(problem)
    try:
        return Strategy.of(_installed()[name].load())
    except _BadAttribute as error:
        raise StrategyFailure(f"strategy {name} has {error}") from error
    except PLUGIN_ERRORS as error:
        raise StrategyFailure(f"strategy {name} failed to load: {error!r}") from error


def find_traits(name: str) -> StrategyTraits:
    """Returns what a strategy declares about itself.

    A strategy that cannot be loaded gets the defaults, and its services stay pending.
    """
    try:
        return find_strategy(name).traits
    except StrategyFailure:
        return StrategyTraits()


def strategy_of(snapshot: Snapshot, service: Service) -> tuple[str, Mapping[str, str]]:
    """Returns the name of the service's strategy, which may be its pool's, and the options."""
    if service.strategy:
        return service.strategy, service.strategy_options
    pool = snapshot.pool(service.pool)
    return pool.strategy, service.strategy_options or pool.strategy_options
