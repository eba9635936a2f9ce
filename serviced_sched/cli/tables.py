"""Each report as a table."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from serviced_sched.cli.output import print_line, print_table
from serviced_sched.model.builds import has_digest, short_digest
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.names import DEFAULT_APP
from serviced_sched.model.units import counted, format_duration, format_list, format_size
from serviced_sched.model.upgrade import describe_next_step
from serviced_sched.operations.setting_values import written

Row = Mapping[str, Any]

OPEN = ("queued", "waiting", "running")  # of a job
_DOWN = ("degraded", "unreachable")


def service_name(row: Row) -> str:
    return str(row["service"]) if row["app"] == DEFAULT_APP else f"{row['app']}.{row['service']}"


def instance_name(row: Row) -> str:
    return f"{service_name(row)}/{row['index']}"


def job_subject(job: Row) -> str:
    return service_name(job) if job["service"] else job["host"] or job.get("pool") or ""


def job_state(job: Row) -> str:
    return "cancelling" if job["cancelling"] else "stalled" if job["stalled"] else str(job["state"])


def job_detail(job: Row) -> str:
    return f"waits for {job['waits_for']}" if job.get("waits_for") else str(job["message"])


def local_time(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else ""


def print_fields(fields: Mapping[str, object]) -> None:
    for label, value in fields.items():
        if value:
            print_line(f"{label + ':':<10} {value}")


def print_instances(rows: Sequence[Row], now: float, why: bool = False) -> None:
    """`why` adds cluster addresses, and why its host won where there is nothing else to say."""
    print_table(
        (
            "INSTANCE",
            "HOST",
            "STATE",
            "HEALTH",
            "UP",
            "RESTARTS",
            "ADDRESS",
            "PORTS",
            "DEVICES",
            "DETAIL",
        ),
        (
            (
                instance_name(row),
                row["host"] or "-",
                row["state"],
                row["health"] if row["state"] == "running" else None,
                format_duration(now - row["started_at"])
                if row["started_at"] and row["state"] == "running"
                else None,
                row["restarts"] or None,
                row.get("address") if why else None,
                ", ".join(map(_port, row["ports"])),
                ",".join(row["devices"]),
                _detail(row, now) or (row["why"] if why else None),
            )
            for row in rows
        ),
    )


def _port(port: Row) -> str:
    protocol = "" if port["protocol"] == "tcp" else f"/{port['protocol']}"
    address = f"[{port['address']}]" if ":" in port["address"] else port["address"]
    address = "*" if port.get("ingress") else address
    return f"{address}:{port['published']}->{port['target']}{protocol}"


def _detail(row: Row, now: float) -> str:
    parts = [row["reason"]]
    if row["state"] == "unreachable" and not row["reason"]:
        parts.append("its host does not answer; see `hosts`")
    if row["next_try"] is not None and row["state"] in ("restarting", "failed"):
        parts.append(f"next try in {format_duration(row['next_try'] - now)}")
    elif row["state"] == "running" and row["exit_code"] is not None:
        parts.append(f"last exit code {row['exit_code']}" + " (out of memory)" * row["oom_killed"])
    return "; ".join(filter(None, parts))


def print_services(rows: Sequence[Row], addresses: bool = False) -> None:
    print_table(
        ("SERVICE", "STATE", "READY", "STRATEGY", "POOL", "ADDRESS", "IMAGE", "DETAIL"),
        (
            (
                service_name(row),
                _service_state(row),
                f"{row['ready']}/{row['wanted']}",
                "per-host" if row["instances"] == "per-host" else row["strategy"],
                row["pool"],
                row.get("address") if addresses else None,
                image_of(row),
                _service_detail(row),
            )
            for row in rows
        ),
    )


def _service_state(row: Row) -> str:
    if row["state"] == "running" and row.get("unhealthy"):
        return "unhealthy"
    is_done = row["state"] == "running" and row.get("completed", 0) >= max(row["wanted"], 1)
    return "completed" if is_done else str(row["state"])


def image_of(row: Row) -> str:
    """With the start of its digest, once that is known."""
    image: str = row["image"]
    if not row.get("digest") or has_digest(image):
        return image
    return f"{image}@{short_digest(row['digest'])}"


def _service_detail(row: Row) -> str:
    parts = ["held"] * bool(row.get("held"))
    parts += [f"{row['outdated']} to replace"] * bool(row["outdated"])
    parts.append(f"stalled: {row['stalled']}" if row.get("stalled") else row["reason"])
    parts += [f"rolled back: {row['rolled_back']}"] if row.get("rolled_back") else []
    return "; ".join(filter(None, parts))


def print_hosts(rows: Sequence[Row]) -> None:
    is_mixed = len({row.get("network") for row in rows}) > 1
    print_table(
        (
            "HOST",
            "STATE",
            "POOL",
            "CPU",
            "MEMORY",
            "DEVICES",
            "STORAGE",
            "INSTANCES",
            "RUNTIMES",
            "NETWORK",
            "LABELS",
            "DETAIL",
        ),
        (
            (
                row["name"],
                row["state"],
                row["pool"],
                f"{row['reserved']['cpu']}/{row['capacity']['cpu']}",
                "/".join(format_size(row[part]["memory"]) for part in ("reserved", "capacity")),
                _devices(row["devices"]),
                ", ".join(map(_storage, row["datastores"])),
                row["instances"],
                ",".join(row["runtimes"]),
                row["network"] if is_mixed else None,
                ",".join(f"{key}={value}" for key, value in sorted(row["labels"].items())),
                _host_detail(row),
            )
            for row in rows
        ),
    )


def _devices(cards: Sequence[Row]) -> str:
    kinds = Counter(card["kind"] for card in cards)
    used = {kind: sum(1 - c["free"] for c in cards if c["kind"] == kind) for kind in kinds}
    return ", ".join(f"{round(used[kind], 3):g}/{number} {kind}" for kind, number in kinds.items())


def _storage(store: Row) -> str:
    return (
        f"{format_size(store['size'] - store['free'])}/{format_size(store['size'])} {store['name']}"
    )


def _host_detail(row: Row) -> str:
    parts = ["cordoned"] if row.get("cordoned") and row["state"] in _DOWN else []
    if row["state"] != "unreachable":
        parts += [*row["faults"].values(), *["burst host"] * row["burst"]]
        parts += ["instances fail to start there"] * bool(row.get("avoided_until"))
        if taken := row.get("taken_ports"):
            parts.append(f"another program holds ingress port {', '.join(taken)} there")
    elif row.get("declared_dead"):
        parts.append("declared dead")
    elif row.get("braked"):
        parts.append("keeps its instances until it returns, or until `brake release`")
    elif row["lost"]:
        parts.append("lost: its grace has ended; start its agent, or use `remove-host`")
    else:
        parts.append("keeps its instances until its grace ends, or until `declare-dead`")
    if any((held := row.get("held_for_standbys", {})).values()):
        parts.append(f"holds {held['cpu']} CPU and {format_size(held['memory'])} for standbys")
    return "; ".join(parts)


def print_status(status: Row, services: Sequence[Row]) -> None:
    def tally(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{number} {name}" for name, number in sorted(counts.items())) or "none"

    roles = Counter(role for agent in status["agents"] for role in agent["roles"])
    settings = status.get("settings", {})
    queue = (name for name in ("predictive-queue", "max-running-jobs") if name in settings)
    lines = {
        "Cluster": status.get("cluster"),
        "Store": status["store"],
        "Upgrade": _upgrade(status),
        "Leader": status["leader"] or "none",
        "Brake": "; ".join(f"on: {row['reason']}" for row in status.get("brake", ())),
        "Agents": ", ".join(counted(number, role) for role, number in sorted(roles.items())),
        "Hosts": tally(status["hosts"]),
        "Services": tally(status["services"]),
        "Instances": tally(status["instances"]),
        "Jobs": tally(status["jobs"]) if status.get("jobs") else None,
        "Queue": ", ".join(f"{name} {written(settings[name])}" for name in queue),
        "Rolled back": ", ".join(service_name(row) for row in services if row.get("rolled_back")),
    }
    print_fields(lines)
    for key, problem in sorted(status.get("corrupt", {}).items()):
        print_fields({"Corrupt": f"{key}: {problem}"})


def _upgrade(status: Row) -> str | None:
    if status.get("format", FORMAT_VERSION) >= FORMAT_VERSION:
        return None
    next_step = describe_next_step(status["to_upgrade"])
    return f"the store is still in format {status['format']}: {next_step}"


def print_changes(changes: Iterable[Row]) -> None:
    for change in changes:
        kind = next((kind for kind in ("pool", "datastore") if kind in change), None)
        subject = f"{kind} {change[kind]}" if kind else service_name(change)
        fields = f": {', '.join(change['fields'])}" if change["fields"] else ""
        idle = f" (it is {change['state']})" if change.get("state") in ("stopped", "paused") else ""
        print_line(f"{subject} {change['change']}{fields}{_new_build(change)}{idle}")


def _new_build(change: Row) -> str:
    old, new = change.get("previous_digest"), change.get("digest")
    if not (old and new and "image" in change["fields"]):
        return ""
    return f" (build {short_digest(old)} -> {short_digest(new)})"


def print_plan(plan: Row) -> None:
    changes = [change for change in plan["changes"] if change["change"] != "unchanged"]
    if changes:
        print_changes(changes)
        print_line()
    rows = [
        (action["action"], instance_name(action), _route(action), action["reason"])
        for action in plan["actions"]
    ]
    for kind in ("pending", "blocked"):
        alike: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row in plan[kind]:
            alike[service_name(row), row["reason"]].append(row["index"])
        for (name, reason), indexes in alike.items():
            slots = format_list([f"{name}/{index}" for index in indexes], 1)
            rows.append((kind, slots, "-", reason))
    if rows:
        print_table(("ACTION", "INSTANCE", "HOST", "REASON"), rows)
        print_line()
    kinds = Counter(action["action"] for action in plan["actions"])
    summary = [f"{number} to {kind}" for kind, number in kinds.items()]
    summary += [f"{len(plan[kind])} {kind}" for kind in ("pending", "blocked") if plan[kind]]
    print_line(f"Plan: {', '.join(summary) or 'no instance changes'}.")


def print_outcome(report: Row) -> None:
    """What a command on hosts leads to, if anything."""
    if report.get("actions") or report.get("pending"):
        print_plan({"changes": [], "blocked": [], **report})


def _route(action: Row) -> str:
    moved = action["from"] not in (None, action["host"])
    return f"{action['from']} -> {action['host']}" if moved else str(action["host"])
