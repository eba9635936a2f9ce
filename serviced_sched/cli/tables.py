"""Prints the tables and lines that several commands share."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

from serviced_sched.cli.output import print_line, print_table
from serviced_sched.model.builds import has_digest, short_digest
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.names import DEFAULT_APP
from serviced_sched.model.pressure import describe_pressure
from serviced_sched.model.service_state import derive_service_state
from serviced_sched.model.units import counted, format_duration, format_list, format_size
from serviced_sched.model.upgrade import describe_next_step
from serviced_sched.operations.setting_values import format_setting

if TYPE_CHECKING:
    from serviced_sched.model.api import (
        ActionRow,
        BasicStatus,
        BrakeRelease,
        ChangeRow,
        Consequences,
        DataMoveRow,
        HostDatastoreRow,
        HostDeviceRow,
        HostRow,
        InstanceRow,
        JobRow,
        Plan,
        PortRow,
        ServiceChange,
        ServiceRow,
        Slot,
        SlotWithReason,
        Status,
        VersionRow,
    )


OPEN_JOB_STATES = ("queued", "waiting", "running")
_DOWN_STATES = ("degraded", "unreachable")


def format_service(app: str, service: str) -> str:
    """Returns APP.NAME, or only NAME for a service of the default app."""
    return service if app == DEFAULT_APP else f"{app}.{service}"


def service_name(row: Slot | ServiceRow | ServiceChange) -> str:
    return format_service(row["app"], row["service"])


def instance_name(row: Slot) -> str:
    return f"{service_name(row)}/{row['index']}"


def job_subject(job: JobRow) -> str:
    """Returns the service, host or pool that a job works on."""
    if job["app"] and job["service"]:
        return format_service(job["app"], job["service"])
    return job["host"] or job["pool"] or ""


def job_state(job: JobRow) -> str:
    if job["cancelling"]:
        return "cancelling"
    return "stalled" if job["stalled"] else job["state"]


def job_detail(job: JobRow) -> str:
    return f"waits for {job['waits_for']}" if job["waits_for"] else job["message"]


def job_progress(job: JobRow) -> str:
    parts = [f"{job['done']}/{job['total']}"] if job["total"] else []
    if total := job["total_bytes"]:
        parts.append(f"{format_size(job['copied_bytes'])} of {format_size(total)} copied")
    return ", ".join(parts)


def format_data_move(row: DataMoveRow) -> str:
    names = format_list([f"{row['app']}.{name}" for name in row["volumes"]])
    size, pause = row["bytes"], row["pause"]
    cost = "its size is not known yet"
    if size is not None and pause is not None:
        length = f"a pause of a restart plus {format_duration(pause)}" if pause else "no pause"
        cost = f"{format_size(size)}; expect {length}"
    return f"the data of {names} is copied: {row['from']} -> {row['to']} ({cost})"


def format_blocked(row: SlotWithReason) -> str:
    return f"{instance_name(row)} blocked: {row['reason']}"


def local_time(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else ""


def print_fields(fields: Mapping[str, object]) -> None:
    for label, value in fields.items():
        if value:
            print_line(f"{label + ':':<10} {value}")


def print_instances(rows: Sequence[InstanceRow], now: float, why: bool = False) -> None:
    """With `why`, it adds cluster addresses, and why a host was chosen if the detail is empty."""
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
                row["address"] if why else None,
                ", ".join(map(_format_port, row["ports"])),
                ",".join(row["devices"]),
                _instance_detail(row, now) or (row["why"] if why else None),
            )
            for row in rows
        ),
    )


def print_services(rows: Sequence[ServiceRow], addresses: bool = False) -> None:
    print_table(
        ("SERVICE", "STATE", "READY", "STRATEGY", "POOL", "ADDRESS", "IMAGE", "DETAIL"),
        (
            (
                service_name(row),
                _service_state(row),
                "-" if _is_scheduled(row) else f"{row['ready']}/{row['wanted']}",
                "per-host" if row["instances"] == "per-host" else row["strategy"],
                row["pool"],
                row["address"] if addresses else None,
                format_image(row),
                _service_detail(row),
            )
            for row in rows
        ),
    )


def format_image(row: ServiceRow | VersionRow) -> str:
    """Returns the image's name, with the start of its digest if that is known."""
    if not row["digest"] or has_digest(row["image"]):
        return row["image"]
    return f"{row['image']}@{short_digest(row['digest'])}"


def print_hosts(rows: Sequence[HostRow]) -> None:
    is_mixed = len({row["network"] for row in rows}) > 1
    print_table(
        (
            "HOST",
            "STATE",
            "POOL",
            "CPU",
            "MEMORY",
            "DEVICES",
            "RESOURCES",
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
                f"{format_size(row['reserved']['memory'])}/{format_size(row['capacity']['memory'])}",
                _format_devices(row["devices"]),
                ", ".join(
                    f"{use['reserved']}/{use['total']} {name}"
                    for name, use in row["resources"].items()
                ),
                ", ".join(map(_format_datastore, row["datastores"])),
                row["instances"],
                ",".join(row["runtimes"]),
                row["network"] if is_mixed else None,
                ",".join(f"{key}={value}" for key, value in sorted(row["labels"].items())),
                _host_detail(row),
            )
            for row in rows
        ),
    )


def print_status(status: BasicStatus, rolled_back: Sequence[ServiceRow]) -> None:
    live = status if _is_from_agent(status) else None
    roles = Counter(role for agent in status["agents"] for role in agent["roles"])
    settings: Mapping[str, object] = status["settings"]
    queue_settings = ("predictive-queue", "max-running-jobs")
    lines = {
        "Cluster": live["cluster"] if live else None,
        "Store": status["store"],
        "ZooKeeper": _describe_zookeeper(live) if live else None,
        "Upgrade": _describe_upgrade(live) if live else None,
        "Leader": status["leader"] or "none",
        "Brake": "; ".join(f"on: {row['reason']}" for row in status["brake"]),
        "Agents": ", ".join(counted(number, role) for role, number in sorted(roles.items())),
        "Hosts": _format_counts(status["hosts"].items()),
        "Short": _describe_short_hosts(status),
        "Services": _format_counts(status["services"].items()),
        "Instances": _format_counts(status["instances"].items()),
        "Jobs": _format_counts(status["jobs"].items()) if status["jobs"] else None,
        "Queue": ", ".join(f"{name} {format_setting(settings[name])}" for name in queue_settings),
        "Rolled back": ", ".join(map(service_name, rolled_back)),
        "Lost images": _describe_lost_images(live) if live else None,
    }
    print_fields(lines)
    if live:
        for key, problem in sorted(live["corrupt"].items()):
            print_fields({"Corrupt": f"{key}: {problem}"})


def _describe_short_hosts(status: BasicStatus) -> str | None:
    short = status.get("short_hosts") or {}
    names = [f"{host} ({', '.join(resources)})" for host, resources in short.items()]
    return f"no new work goes to {format_list(names)}; see `hosts`" if names else None


def _describe_lost_images(status: Status) -> str | None:
    if not (rows := status.get("lost_images")):
        return None
    names = format_list([f"{row['app']}.{row['service']}" for row in rows])
    apps = ", ".join(sorted({row["app"] for row in rows}))
    return (
        f"no live host keeps the images or files of {names}, so new instances may not start; "
        f"run `apply` in the project folder of {apps}"
    )


def _describe_zookeeper(status: Status) -> str | None:
    if not (zookeeper := status.get("zookeeper")):
        return None
    members, survives = zookeeper["members"], zookeeper["survives"]
    groups = {
        "voters": [each["host"] for each in members if each["votes"]],
        "spare": [each["host"] for each in members if not each["votes"]],
        "down": [each["host"] for each in members if not each["up"]],
    }
    parts = [f"survives {counted(survives, 'failure') if survives else 'no failure'}"]
    parts += (f"{name}: {', '.join(hosts)}" for name, hosts in groups.items() if hosts)
    if not {agent["name"] for agent in status["agents"]}.isdisjoint(groups["down"]):
        parts.append("check that the schedulers reach each other's ZooKeeper ports")
    if (missing := 3 - len(members)) > 0:
        parts.append(f"join {counted(missing, 'more scheduler')} to survive one")
    return "; ".join(parts)


def print_changes(changes: Iterable[ChangeRow]) -> None:
    for change in changes:
        text: str = change["change"]
        if change["fields"]:
            text += f": {', '.join(change['fields'])}"
        if "pool" in change:
            print_line(f"pool {change['pool']} {text}")
        elif "datastore" in change:
            print_line(f"datastore {change['datastore']} {text}")
        else:
            idle = f" (it is {change['state']})" if change["state"] in ("stopped", "paused") else ""
            print_line(f"{service_name(change)} {text}{_describe_new_build(change)}{idle}")


def print_plan(plan: Plan) -> None:
    changes = [change for change in plan["changes"] if change["change"] != "unchanged"]
    if changes:
        print_changes(changes)
        print_line()
    _print_actions(plan["actions"], {"pending": plan["pending"], "blocked": plan["blocked"]})


def print_consequences(report: Consequences | BrakeRelease) -> None:
    """Prints what the leader would do after a command on hosts, if it would do anything."""
    actions, pending = report.get("actions", []), report.get("pending", [])
    if actions or pending:
        _print_actions(actions, {"pending": pending})


def _format_port(port: PortRow) -> str:
    protocol = "" if port["protocol"] == "tcp" else f"/{port['protocol']}"
    address = f"[{port['address']}]" if ":" in port["address"] else port["address"]
    address = "*" if port.get("ingress") else address
    return f"{address}:{port['published']}->{port['target']}{protocol}"


def _instance_detail(row: InstanceRow, now: float) -> str:
    parts = [row["reason"]]
    if row["state"] == "unreachable" and not row["reason"]:
        parts.append("its host does not answer; see `hosts`")
    if row["next_try"] is not None and row["state"] in ("restarting", "failed"):
        parts.append(f"next try in {format_duration(row['next_try'] - now)}")
    elif row["state"] == "running" and row["exit_code"] is not None:
        cause = " (out of memory)" if row["oom_killed"] else ""
        parts.append(f"last exit code {row['exit_code']}{cause}")
    return "; ".join(filter(None, parts))


def _is_scheduled(row: ServiceRow) -> bool:
    batch = row.get("batch")  # An agent of the previous release sends no such field.
    return bool(batch and batch["schedule"])


def describe_schedule(row: ServiceRow) -> str:
    """Says when a scheduled service runs next, and how its last run went. Else it is empty."""
    if not (_is_scheduled(row) and (batch := row["batch"])):
        return ""
    parts = [f"next run at {local_time(batch['next_run'])}"] if batch["next_run"] else []
    if last := batch["last_run"]:
        parts.append(
            ": ".join(filter(None, (f"run {last['number']} {last['state']}", last["reason"])))
        )
    return "; ".join(parts)


def _service_state(row: ServiceRow) -> str:
    if _is_scheduled(row) and row["state"] == "running":
        return "scheduled"
    return derive_service_state(
        row["state"],
        wanted=row["wanted"],
        unhealthy=row["unhealthy"],
        completed=row["completed"],
        has_failed=bool(row["batch"] and row["failure"]),
    )


def _service_detail(row: ServiceRow) -> str:
    parts = ["held"] if row["held"] else []
    if row["outdated"]:
        parts.append(f"{row['outdated']} to replace")
    parts.append(f"stalled: {row['stalled']}" if row["stalled"] else row["reason"])
    parts.append(describe_schedule(row))
    if scaling := row.get("autoscale"):  # An agent of the previous release omits it.
        bounds = f"autoscaled from {scaling['min_instances']} to {scaling['max_instances']}"
        parts.append(f"{bounds}: {scaling['reason']}" if scaling["reason"] else bounds)
    if row["rolled_back"]:
        parts.append(f"rolled back: {row['rolled_back']}")
    return "; ".join(filter(None, parts))


def _format_devices(devices: Sequence[HostDeviceRow]) -> str:
    totals = Counter(device["kind"] for device in devices)
    used = {kind: sum(1 - d["free"] for d in devices if d["kind"] == kind) for kind in totals}
    return ", ".join(f"{round(used[kind], 3):g}/{total} {kind}" for kind, total in totals.items())


def _format_datastore(store: HostDatastoreRow) -> str:
    return (
        f"{format_size(store['size'] - store['free'])}/{format_size(store['size'])} {store['name']}"
    )


def _host_detail(row: HostRow) -> str:
    parts = ["cordoned"] if row["cordoned"] and row["state"] in _DOWN_STATES else []
    if row["state"] != "unreachable":
        parts += row["faults"].values()
        if pressure := row.get("pressure"):
            parts.append(f"{describe_pressure(pressure)}, so it gets no new work")
        if row["burst"]:
            parts.append("burst host")
        if row["avoided_until"]:
            parts.append("instances fail to start there")
        if taken := row["taken_ports"]:
            parts.append(f"another program holds ingress port {', '.join(taken)} there")
    elif row["declared_dead"]:
        parts.append("declared dead")
    elif row["braked"]:
        parts.append("keeps its instances until it returns, or until `brake release`")
    elif row["lost"]:
        parts.append("lost: its grace has ended; start its agent, or use `remove-host`")
    else:
        parts.append("keeps its instances until its grace ends, or until `declare-dead`")
    if any((held := row["held_for_standbys"]).values()):
        parts.append(f"holds {held['cpu']} CPU and {format_size(held['memory'])} for standbys")
    return "; ".join(parts)


def _is_from_agent(status: BasicStatus) -> TypeGuard[Status]:
    return "agent" in status


def _format_counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{number} {state}" for state, number in sorted(counts)) or "none"


def _describe_upgrade(status: Status) -> str | None:
    if status["format"] >= FORMAT_VERSION:
        return None
    next_step = describe_next_step(status["to_upgrade"])
    return f"the store is still in format {status['format']}: {next_step}"


def _describe_new_build(change: ServiceChange) -> str:
    old, new = change.get("previous_digest"), change.get("digest")
    if not (old and new and "image" in change["fields"]):
        return ""
    return f" (build {short_digest(old)} -> {short_digest(new)})"


def _print_actions(
    actions: Sequence[ActionRow], waiting: Mapping[str, Sequence[SlotWithReason]]
) -> None:
    """Prints the leader's steps. `waiting` holds the pending and the blocked instances."""
    rows: list[tuple[str, str, str, str]] = [
        (action["action"], instance_name(action), _format_route(action), action["reason"])
        for action in actions
    ]
    for kind, slots in waiting.items():
        by_reason: dict[tuple[str, str], list[str]] = defaultdict(list)
        for slot in slots:
            by_reason[service_name(slot), slot["reason"]].append(instance_name(slot))
        for (_, reason), names in by_reason.items():
            rows.append((kind, format_list(names, 1), "-", reason))
    if rows:
        print_table(("ACTION", "INSTANCE", "HOST", "REASON"), rows)
        print_line()
    counts = Counter(action["action"] for action in actions)
    summary = [f"{number} to {kind}" for kind, number in counts.items()]
    summary += [f"{len(slots)} {kind}" for kind, slots in waiting.items() if slots]
    print_line(f"Plan: {', '.join(summary) or 'no instance changes'}.")


def _format_route(action: ActionRow) -> str:
    moved = action["from"] not in (None, action["host"])
    return f"{action['from']} -> {action['host']}" if moved else action["host"]
