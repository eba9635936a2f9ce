"""Reads and writes the values of cluster settings, by the names that operators use.

The command line imports this module at start-up, so it must not import the store or the planner.
"""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from serviced_sched.model.address_range import parse_range
from serviced_sched.model.autoscale import parse_prometheus_url
from serviced_sched.model.cluster import MIN_CERTIFICATE_LIFE, Settings
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.job import MAX_MOVES
from serviced_sched.model.units import parse_duration

if TYPE_CHECKING:  # Every command imports this module, and the types take 10 ms to import.
    from serviced_sched.model import api

_FLAGS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}

SHORT_CERTIFICATE_LIFE = 86400.0


class Setting(NamedTuple):
    parse: Callable[[str], Any]
    about: str


def _parse_flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError(f"{text!r} is neither yes nor no")
    return _FLAGS[text.lower()]


def _make_number_parser(
    kind: Callable[[str], float], low: int, high: int
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if isfinite(value := kind(text)) and low <= value <= high:
                return value
        except (ValueError, OverflowError):
            pass
        noun = "whole number" if kind is int else "number"
        raise ValueError(f"{text!r} is not a {noun} from {low} to {high}")

    return parse


def _parse_certificate_life(text: str) -> float:
    if (seconds := parse_duration(text)) < MIN_CERTIFICATE_LIFE:
        raise ValueError(f"{text!r} is less than {MIN_CERTIFICATE_LIFE:g}s; write it like 90d")
    if seconds < SHORT_CERTIFICATE_LIFE and not text.strip()[-1].isalpha():
        raise ValueError(f"{text!r} has no unit; write it like 90d or 12h")
    return seconds


SETTINGS = {
    "predictive-queue": Setting(
        _parse_flag, "Whether jobs that would wait for others are put last"
    ),
    "max-running-jobs": Setting(
        _make_number_parser(int, 1, 1000), "How many jobs may have a slot at once"
    ),
    "auto-rebalance": Setting(_parse_flag, "Whether the leader rebalances automatically"),
    "rebalance-gain": Setting(
        _make_number_parser(float, 0, 1000), "The smallest drop in the score that justifies moves"
    ),
    "rebalance-settle": Setting(parse_duration, "How long a host must have been ready, in seconds"),
    "rebalance-moves": Setting(
        _make_number_parser(int, 1, MAX_MOVES), "The most moves in one automatic round"
    ),
    "brake-hosts": Setting(
        _make_number_parser(int, 0, 100_000),
        "How many vanished hosts turn the brake on; 0 disables it",
    ),
    "brake-share": Setting(
        _make_number_parser(float, 0, 1), "What share of a pool must vanish to turn the brake on"
    ),
    "network-range": Setting(
        lambda text: str(parse_range(text)), "Where new addresses of the cluster network come from"
    ),
    "certificate-life": Setting(
        _parse_certificate_life, "How long a host's certificate is valid, in seconds"
    ),
    "prometheus-url": Setting(
        parse_prometheus_url, "The Prometheus that answers the queries of autoscaled services"
    ),
}


def settings_by_name(settings: Settings) -> "api.SettingValues":
    return {
        "predictive-queue": settings.predictive_queue,
        "max-running-jobs": settings.max_running_jobs,
        "auto-rebalance": settings.auto_rebalance,
        "rebalance-gain": settings.rebalance_gain,
        "rebalance-settle": settings.rebalance_settle,
        "rebalance-moves": settings.rebalance_moves,
        "brake-hosts": settings.brake_hosts,
        "brake-share": settings.brake_share,
        "network-range": settings.network_range,
        "certificate-life": settings.certificate_life,
        "prometheus-url": settings.prometheus_url,
    }


def format_setting(value: object) -> str:
    """Formats a value in the way that `config set` reads it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_setting_name(name: str) -> str:
    """Returns the setting's name in its usual spelling, or raises NotFound."""
    if (normalised := name.replace("_", "-").lower()) not in SETTINGS:
        hint = did_you_mean(normalised, SETTINGS) or f"; there are {', '.join(SETTINGS)}"
        raise NotFound(f"no setting named {name!r}{hint}")
    return normalised


def update_settings(settings: Settings, texts: Mapping[str, object]) -> Settings:
    """Returns the settings with these values, which are parsed from their text."""
    for spelling, text in texts.items():
        name = parse_setting_name(spelling)
        try:
            settings = replace(
                settings, **{_field_name(name): SETTINGS[name].parse(str(text).strip())}
            )
        except ValueError as error:
            raise BadInput(f"{name}: {error}") from None
    return settings


def _field_name(name: str) -> str:
    return name.replace("-", "_")
