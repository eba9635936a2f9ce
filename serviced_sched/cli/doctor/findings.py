"""The result of one check, and how results are printed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import typer

from serviced_sched.cli.output import escape_controls
from serviced_sched.model.units import format_list

Status = Literal["ok", "warning", "failed", "skipped"]

RESTART = "`systemctl restart serviced-sched`"
SEE_LOG = "`journalctl -u serviced-sched`"

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}
_MAX_LISTED = 5


class Finding(NamedTuple):
    check: str
    status: Status
    message: str
    fix: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding(check, "warning", message, fix)


def failed(check: str, message: str, fix: str) -> Finding:
    return Finding(check, "failed", message, fix)


def skipped(check: str, why: str) -> Finding:
    return Finding(check, "skipped", why)


def format_names(names: Iterable[str]) -> str:
    """Joins the first few names, so that a message stays short even with thousands of hosts."""
    return format_list(sorted(names), _MAX_LISTED)


def all_passed(findings: Iterable[Finding]) -> bool:
    return all(finding.status != "failed" for finding in findings)


def as_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {"ok": all_passed(findings), "checks": [finding._asdict() for finding in findings]}


def print_findings(findings: Sequence[Finding]) -> None:
    status_width = max(map(len, _COLOURS))
    check_width = max(len(finding.check) for finding in findings)
    for check, status, message, fix in findings:
        styled = typer.style(status.ljust(status_width), fg=_COLOURS[status])
        typer.echo(f"{styled}  {check.ljust(check_width)}  {escape_controls(message)}")
        if fix:
            indent = " " * (status_width + check_width + 4)
            typer.echo(f"{indent}{typer.style('fix:', bold=True)} {escape_controls(fix)}")
    counts = Counter[str](finding.status for finding in findings)
    typer.echo("\n" + ", ".join(f"{status}: {counts[status]}" for status in _COLOURS))
