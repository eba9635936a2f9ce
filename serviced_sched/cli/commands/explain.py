"""`explain`: why an instance waits, or why its host won."""

from collections import defaultdict
from collections.abc import Sequence

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import (
    CaFile,
    ClusterFile,
    Format,
    Instances,
    Output,
    Server,
    TokenFile,
    split_instance,
)
from serviced_sched.cli.output import print_line, print_table
from serviced_sched.cli.tables import Row, instance_name
from serviced_sched.cli.target import look_at
from serviced_sched.model.units import counted

_MAX_ROWS = 20  # more hosts than this are grouped by reason
_MAX_CANDIDATES = 5
_STAGES = {"pool": "in its pool", "allowed": "allowed", "room": "with room", "matching": "matching"}


def explain(
    target: Instances,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Say why an instance waits, or why its host won. Exits with 1 if it is pending."""
    name, index = split_instance(target)
    report = look_at(server, token_file, ca_file, cluster).explain(name, index)
    show(report, output, _print_explanation)
    raise typer.Exit(int(report["state"] == "pending"))


def _print_explanation(report: Row) -> None:
    name, hosts = instance_name(report), report["hosts"]
    if report["state"] == "pending":
        print_line(f"{name} is pending: {report['reason']}")
    else:
        verb = "would go to" if report["state"] == "planned" else "is on"
        print_line(f"{name} {verb} {report['host']}" + f": {report['why']}" * bool(report["why"]))
        for line in filter(None, (report["today"], report["reason"])):
            print_line(f"  {line}")
    print_line()
    stages = (f"{report['funnel'][stage]} {words}" for stage, words in _STAGES.items())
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
    _print_offers(report)


def _print_offers(report: Row) -> None:
    moving, stopping = report["make_room"], report["preempt"]
    verb = "would make" if report["state"] != "placed" else "made" * (not report["reason"])
    if moving and moving["reason"]:
        print_line()
        print_line(f"Moves cannot make room: {moving['reason']}.")
    elif moving:
        print_line()
        count = counted(len(moving["moves"]), "move")
        print_line(f"{count} {verb or 'will make'} room on {moving['host']}:")
        for move in moving["moves"]:
            print_line(f"  {instance_name(move)} from {move['from']} to {move['to']}")
        _print_setting(report, "make_room")
    if stopping:
        print_line()
        count = counted(len(stopping["victims"]), "instance")
        print_line(f"Stopping {count} of lower priority would make room on {stopping['host']}:")
        for victim in stopping["victims"]:
            print_line(f"  {instance_name(victim)} on {victim['host']}")
        _print_setting(report, "preempt")


def _print_setting(report: Row, key: str) -> None:
    if report["state"] == "pending" and not report[key]["allowed"]:
        print_line(f"To allow this, set `{key}: true` on pool {report['pool']}.")


def _print_hosts(hosts: Sequence[Row], chosen: str | None) -> None:
    rows = []
    for host in hosts:
        name = host["name"]
        if not host["refusals"]:
            figures = (f"{figure} {host[figure]}" for figure in ("score", "siblings", "instances"))
            rows.append((name, "chosen" if name == chosen else "fits", ", ".join(figures)))
        else:
            reasons = (reason.removeprefix(f"{name} ") for reason in host["refusals"])
            rows.append((name, _verdict(host), "; ".join(reasons)))
    print_table(("HOST", "VERDICT", "DETAIL"), rows)


def _verdict(host: Row) -> str:
    return f"fails {', '.join(host['rules'])}" if host["rules"] else "fits"


def _print_groups(hosts: Sequence[Row]) -> None:
    groups: dict[str, list[Row]] = defaultdict(list)
    for host in hosts:
        groups[_verdict(host)].append(host)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    print_table(
        ("HOSTS", "VERDICT", "FOR EXAMPLE"),
        (
            (len(alike), rules, "; ".join(alike[0]["refusals"]) or alike[0]["name"])
            for rules, alike in ordered
        ),
    )
