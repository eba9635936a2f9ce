"""`explain`: says why an instance is pending, or why its host was chosen."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import Instances, split_instance
from serviced_sched.cli.output import print_line, print_table
from serviced_sched.cli.tables import instance_name
from serviced_sched.cli.target import Target
from serviced_sched.model.units import counted, format_duration, format_size

if TYPE_CHECKING:
    from serviced_sched.model.api import AutoscaleSummary, Explanation, HostExplanation

_MAX_ROWS = 20  # With more hosts than this, the table groups them by reason.
_MAX_CANDIDATES = 5
_STAGES = {"pool": "in its pool", "allowed": "allowed", "room": "with room", "matching": "matching"}

_SOURCES = {"measured": "its measured use", "limit": "its limit", "default": "the default"}


@command("explain web/0")
def explain(instance: Instances, target: Target) -> None:
    """Say why an instance waits, or why its host was chosen. Exits with 1 if it is pending."""
    name, index = split_instance(instance)
    report = target.open().explain(name, index)
    target.show(report, _print_explanation)
    raise typer.Exit(1 if report["state"] == "pending" else 0)


def _print_explanation(report: Explanation) -> None:
    name, hosts = instance_name(report), report["hosts"]
    if report["state"] == "pending":
        print_line(f"{name} is pending: {report['reason']}")
    else:
        verb = "would go to" if report["state"] == "planned" else "is on"
        why = f": {report['why']}" if report["why"] else ""
        print_line(f"{name} {verb} {report['host']}{why}")
        for line in filter(None, (report["today"], report["reason"])):
            print_line(f"  {line}")
    _print_estimate(report)
    print_line()
    funnel: Mapping[str, object] = report["funnel"]
    stages = (f"{funnel[stage]} {words}" for stage, words in _STAGES.items())
    print_line(" -> ".join([counted(len(hosts), "host"), *stages]))
    print_line()
    if len(hosts) <= _MAX_ROWS:
        _print_hosts(hosts, report["host"])
    else:
        _print_groups(hosts)
        fitting = [host for host in hosts if not host["refusals"]]
        fitting.sort(key=lambda host: (host["name"] != report["host"], host["score"]))
        by_name = {host["name"]: host for host in hosts}
        print_line()
        print_line("Some that fit:" if fitting else "Nearest misses:")
        shown = fitting[:_MAX_CANDIDATES] or [by_name[name] for name in report["nearest"]]
        _print_hosts(shown, report["host"])
    if report["fix"]:
        print_line()
        print_line(f"Nearest fix: {report['fix']}.")
    _print_ways_to_make_room(report)
    if scaling := report.get("autoscale"):  # An agent of the previous release omits it.
        _print_autoscaling(scaling)


def _print_autoscaling(scaling: AutoscaleSummary) -> None:
    print_line()
    print_line(
        f"Autoscaled from {scaling['min_instances']} to {scaling['max_instances']} instances, "
        f"for {scaling['target']} in each."
    )
    print_line(f"  {': '.join(filter(None, (scaling['state'], scaling['reason'])))}")
    if scaling["changed"]:
        age = format_duration(time.time() - scaling["changed"])
        print_line(f"  last changed {age} ago, {scaling['last_change']}")


def _print_estimate(report: Explanation) -> None:
    if estimate := report["estimate"]:
        amounts = (
            (f"{estimate['cpu']} cpu", estimate["cpu_source"]),
            (f"{format_size(estimate['memory'])} of memory", estimate["memory_source"]),
        )
        parts = (f"{amount} ({_SOURCES[source]})" for amount, source in amounts if source)
        print_line(f"  it counts by an estimate: {' and '.join(parts)}")
    elif report["counts_estimates"]:
        print_line("  the scores count estimates for what other instances do not reserve")


def _print_ways_to_make_room(report: Explanation) -> None:
    moving, stopping = report["make_room"], report["preempt"]
    verb = "would make"
    if report["state"] == "placed":
        verb = "will make" if report["reason"] else "made"
    # A token limited to apps gets an empty list if all the moves or victims are in other apps.
    if moving and moving["reason"]:
        print_line()
        print_line(f"Moves cannot make room: {moving['reason']}.")
    elif moving:
        print_line()
        if count := len(moving["moves"]):
            print_line(f"{counted(count, 'move')} {verb} room on {moving['host']}:")
        else:
            print_line(f"Moving other apps' instances {verb} room on {moving['host']}.")
        for move in moving["moves"]:
            print_line(f"  {instance_name(move)} from {move['from']} to {move['to']}")
        _print_setting_hint(report, "make_room", moving["allowed"])
    if stopping:
        print_line()
        effect = f"of lower priority would make room on {stopping['host']}"
        if count := len(stopping["victims"]):
            print_line(f"Stopping {counted(count, 'instance')} {effect}:")
        else:
            print_line(f"Stopping other apps' instances {effect}.")
        for victim in stopping["victims"]:
            print_line(f"  {instance_name(victim)} on {victim['host']}")
        _print_setting_hint(report, "preempt", stopping["allowed"])


def _print_setting_hint(report: Explanation, key: str, is_allowed: bool) -> None:
    if report["state"] == "pending" and not is_allowed:
        print_line(f"To allow this, set `{key}: true` on pool {report['pool']}.")


def _print_hosts(hosts: Sequence[HostExplanation], chosen: str | None) -> None:
    rows = []
    for host in hosts:
        name = host["name"]
        if not host["refusals"]:
            figures = (
                f"score {host['score']}, siblings {host['siblings']}, instances {host['instances']}"
            )
            figures += ", busy" if host["busy"] else ""
            rows.append((name, "chosen" if name == chosen else "fits", figures))
        else:
            reasons = (reason.removeprefix(f"{name} ") for reason in host["refusals"])
            rows.append((name, _format_result(host), "; ".join(reasons)))
    print_table(("HOST", "VERDICT", "DETAIL"), rows)


def _format_result(host: HostExplanation) -> str:
    return f"fails {', '.join(host['rules'])}" if host["rules"] else "fits"


def _print_groups(hosts: Sequence[HostExplanation]) -> None:
    groups: dict[str, list[HostExplanation]] = defaultdict(list)
    for host in hosts:
        groups[_format_result(host)].append(host)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    print_table(
        ("HOSTS", "VERDICT", "FOR EXAMPLE"),
        (
            (len(members), rules, "; ".join(members[0]["refusals"]) or members[0]["name"])
            for rules, members in ordered
        ),
    )
