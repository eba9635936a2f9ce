"""Reads the cron expressions and time zones that users write."""

from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from serviced_sched.model.errors import did_you_mean

MAX_CRON = 500  # characters
_CRON_HELP = "give minute, hour, day of month, month and day of week, like '30 2 * * mon-fri'"
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def parse_zone(text: str) -> str:
    zones, wanted = _zones_by_lower_name(), text.strip().lower()
    if wanted in zones:
        return zones[wanted]
    in_city = (f"; did you mean {zones[name]}?" for name in zones if name.endswith(f"/{wanted}"))
    hint = next(in_city, "") or did_you_mean(text, zones.values())
    raise ValueError(f"{text!r} is not a time zone{hint or '; name one like Europe/Berlin'}")


def parse_cron(text: str, now: float = 0.0) -> str:
    if len(text) > MAX_CRON:
        raise ValueError(f"is over {MAX_CRON} characters; write ranges and steps, like 0-30/5")
    text = _SHORTHANDS.get(text.strip().lower(), text)
    fields = text.split()
    if len(fields) != 5:
        raise ValueError(f"{text!r} does not have five fields; {_CRON_HELP}")
    try:
        first = next(CronSim(text, datetime.fromtimestamp(now, ZoneInfo("UTC"))), None)
    except CronSimError as error:
        raise ValueError(f"{text!r} has a {str(error).lower()}; {_CRON_HELP}") from None
    if not first:
        raise ValueError(f"{text!r} never comes; check its days and months")
    return " ".join(fields)


@cache
def _zones_by_lower_name() -> dict[str, str]:
    """Leaves out `localtime`, which could mean a different zone on each leader."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}
