"""`--wait`: follow services until each has settled."""

import time
from collections.abc import Callable, Iterable

from serviced_sched.cli.following import Line, follow, too_late
from serviced_sched.cli.output import tell
from serviced_sched.cli.tables import OPEN, Row, service_name
from serviced_sched.client import Client
from serviced_sched.model.names import service_key

_MAX_NAMED = 200  # so many fit in a request; for more it lists all
_GONE = {"state": "removed", "settled": True, "ready": 0, "wanted": 0, "reason": ""}


def wait_for(
    client: Client,
    changes: Iterable[Row],
    timeout: float,
    give_up: Callable[[], bool] = lambda: False,
    level: str = "error",
    *,
    updating: bool = True,
    jobs: Iterable[str] = (),
) -> bool:
    """Whether they settled in time. With `updating`, not if rolled back or called off.

    The wait ends as soon as one of them has failed, as others may be waiting for that one.
    """
    watched = {service_name(change): change for change in changes if "service" in change}
    keys = [service_key(change["app"], change["service"]) for change in watched.values()]
    if len(keys) > _MAX_NAMED:
        keys = []
    undone: dict[str, str] = {}
    called_off: dict[str, str] = {}
    failures: dict[str, str] = {}
    unfinished = set(jobs)
    settled_since: dict[str, float] = {}

    def look(client: Client) -> list[Line]:
        found, lines = {service_name(row): row for row in client.services(keys=keys)}, []
        current = {found[name].get("job") for name in watched if name in found} - {None}
        if updating and unfinished - current:
            open_now = set()
            for job in (job for job in client.jobs() if job["id"] in unfinished):
                if job["state"] in OPEN:
                    open_now.add(job["id"])
                elif why := _why_called_off(job):
                    called_off[service_name(job)] = why
            unfinished.intersection_update(open_now)
        unfinished.update(filter(None, current))
        for name, change in watched.items():
            if why := called_off.get(name, ""):
                lines.append(Line(name, f"{name}: {why}", "failed"))
                continue
            row = found.get(name) or {**change, **_GONE}
            if updating and row.get("rolled_back") and row["version"] > change["version"]:
                undone[name] = f"version {change['version']} was rolled back: {row['rolled_back']}"
            if row.get("failure"):
                failures[name] = row["failure"]
                row = row | {"settled": True}
            if change.get("change") == "created" and name not in failures:
                row = _monitored(row, settled_since, time.monotonic())
            lines.append(_line(row, undone.get(name) or failures.get(name)))
        if failures:
            return [
                each._replace(state="note") if each.state == "waiting" else each for each in lines
            ]
        return lines

    lines = follow(client, look, timeout, give_up)
    if lines is None:
        return False
    for name, why in (*undone.items(), *called_off.items(), *failures.items()):
        tell(level, f"{name}: {why}")
    if any(line.state == "waiting" for line in lines):
        tell(level, too_late(timeout, lines))
    return all(line.state == "done" for line in lines)


def _monitored(row: Row, settled_since: dict[str, float], now: float) -> Row:
    """A new service has no update to watch it, so the wait does: it must stay ready for a while."""
    name = service_name(row)
    if not row["settled"]:
        settled_since.pop(name, None)
        return row
    is_running = row["state"] == "running" and row["ready"] > row.get("completed", 0)
    monitor = row.get("monitor", 0)
    if not is_running or now - settled_since.setdefault(name, now) >= monitor:
        return row
    return {**row, "settled": False, "reason": f"checking that it stays ready for {monitor:g} s"}


def _why_called_off(job: Row) -> str:
    """One that fails after it has begun is rolled back, which is worth waiting for."""
    if job["state"] in ("cancelled", "rejected") or (
        job["state"] == "failed" and not job["started"]
    ):
        return f"{job['kind']} {job['id']} is {job['state']}: {job['message']}"
    return ""


def _line(row: Row, undone: str | None) -> Line:
    progress = f"{row['ready']}/{row['wanted']} ready"
    if row["state"] != "running":
        progress = row["state"] if row["settled"] else f"to be {row['state']}"
    elif row["outdated"]:
        progress += f", {row['outdated']} to replace"
    detail = undone or (f"stalled: {row['stalled']}" if row.get("stalled") else row["reason"])
    name = service_name(row)
    text = f"{name}: {progress}" + f" ({detail})" * bool(detail)
    return Line(name, text, "waiting" if not row["settled"] else "failed" if undone else "done")
