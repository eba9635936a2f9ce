"""The `plan` operation, and the reports that say what a change would do.

Other operations use these reports for their dry runs.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from msgspec import Struct, structs

from serviced_sched.analysis.after_loss import find_blocked_repairs, snapshot_after_loss
from serviced_sched.analysis.optimize import Optimization, optimize
from serviced_sched.analysis.packing.budget import Clock
from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.solver.solve import Aim
from serviced_sched.model import api
from serviced_sched.model.access import Token
from serviced_sched.model.builds import digest_of
from serviced_sched.model.control_plane import UNKNOWN_CONTROL_PLANE, ControlPlane
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import Stale
from serviced_sched.model.hidden_values import assume_same_values, has_placeholders
from serviced_sched.model.host import Pool
from serviced_sched.model.secret import missing_secret_warnings
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import revision_of
from serviced_sched.model.units import format_list
from serviced_sched.operations import permissions
from serviced_sched.operations.builds.record import with_found_builds
from serviced_sched.operations.checks.spelling import check_spelling
from serviced_sched.operations.edits import (
    Edit,
    edits_for_apply,
    select_planned_edits,
    snapshot_after,
)
from serviced_sched.operations.listings.rows import slot_row, slot_with_reason
from serviced_sched.operations.listings.views import Views
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.validation import find_placeholders
from serviced_sched.operations.warnings import find_warnings

# A preview holds only these kinds of action.
_VISIBLE_KINDS: dict[str, api.VisibleAction] = {k: k for k in get_args(api.VisibleAction)}
_SOLVER_WARNING = (
    "another arrangement may fit more, so the leader will try the solver, and may place instances "
    "differently; see what it finds with --optimize"
)


class Optimize(NamedTuple):
    """The options of `--optimize`, which runs the solver."""

    time_limit: float
    fewest_hosts: bool = False
    clock: Clock = time.monotonic  # It measures the time limit. A benchmark may count CPU time.

    def run(self, snapshot: Snapshot, now: float) -> Optimization:
        aim: Aim = "fewest-hosts" if self.fewest_hosts else "strategies"
        return optimize(snapshot, now, self.time_limit, aim, clock=self.clock)


class PlanRequest(Struct, frozen=True):
    definitions: Definitions
    prune: bool = False
    optimize: Optimize | None = None
    without: Sequence[str] = ()  # hosts to treat as lost, each as HOST or LABEL=VALUE


@query("viewer", per_app=True)
def plan(cluster: ClusterView, request: PlanRequest) -> api.Plan:
    token, definitions = cluster.token, request.definitions
    if request.optimize:
        check_may_optimize(token)
    found = cluster.agent.find_builds(token, definitions)
    definitions = with_found_builds(definitions, found)
    snapshot, now = cluster.snapshot, cluster.now
    permissions.check_definitions(token, snapshot, definitions, request.prune)
    definitions, uncompared = _assume_hidden_values(snapshot, definitions)
    edits = edits_for_apply(snapshot, definitions, request.prune, now)
    control_plane = cluster.control_plane()
    report = edits_report(snapshot, edits, now, request.optimize, request.without, control_plane)
    if definitions.kept_builds:  # The builds to come may change a service, or restart another.
        report["expect"] = {edit.subject: edit.expectation for edit in edits}
    report["warnings"] = [
        *permissions.predict_refusals(token, snapshot, edits),
        *report["warnings"],
        *found.warnings,
        *map(str, find_placeholders(request.definitions.services)),
        *warn_of_missing_secrets(cluster, definitions.services),
    ]
    if uncompared:
        report["warnings"].append(
            f"the stored values of {format_list(uncompared)} are hidden from viewers, so this plan "
            "assumes that no variable, config or command has a new value; an operator's plan "
            "compares them"
        )
    return report


def _assume_hidden_values(
    snapshot: Snapshot, definitions: Definitions
) -> tuple[Definitions, list[str]]:
    """Gives the services the placeholders of their stored versions, and returns their keys too."""
    services, uncompared = [], []
    for service in definitions.services:
        old = snapshot.services.get(service.key)
        if old and old.state != "removed" and has_placeholders(old):
            task = assume_same_values(service.task, old.task)
            actions = {name: old.actions.get(name, new) for name, new in service.actions.items()}
            service = structs.replace(
                service, task=task, revision=revision_of(task), actions=actions
            )
            uncompared.append(service.key)
        services.append(service)
    return replace(definitions, services=tuple(services)), uncompared


def check_may_optimize(token: Token) -> None:
    permissions.check_no_app_limit(token, "the solver places every app's instances, so it")


def warn_of_missing_secrets(cluster: ClusterView, services: Iterable[Service]) -> list[str]:
    """Returns warnings about the secrets that these services use and that are not stored.

    A snapshot file does not say which secrets exist, so it causes no warning.
    """
    return missing_secret_warnings(services, cluster.cache.secrets) if cluster.has_store else []


def optimization_report(result: Optimization) -> api.OptimizationReport:
    best, ordinary = result.best, result.ordinary
    return {
        "status": result.status,
        "improved": bool(result.suggestions),
        "wanted": result.wanted.total(),
        "placed": best.placed.total(),
        "ordinary_placed": ordinary.placed.total(),
        "hosts": best.hosts,
        "ordinary_hosts": ordinary.hosts,
        "hosts_bound": result.hosts_bound,
        "gap": round(result.gap, 6),
        "priorities": [
            {
                "priority": priority,
                "wanted": wanted,
                "placed": best.placed[priority],
                "ordinary_placed": ordinary.placed[priority],
                "bound": result.bounds[priority],
            }
            for priority, wanted in sorted(result.wanted.items(), reverse=True)
        ],
        "notes": result.notes,
        "proposal": [
            {"service": s.service, "index": s.index, "host": s.host, "claims": list(s.claims)}
            for s in result.suggestions
        ],
    }


def edits_report(
    snapshot: Snapshot,
    edits: Sequence[Edit],
    now: float,
    optimize: Optimize | None = None,
    without: Sequence[str] = (),
    control_plane: ControlPlane = UNKNOWN_CONTROL_PLANE,
) -> api.Plan:
    """Returns the plan for these edits, after the loss of any hosts in `without`."""
    waiting = find_blocked_repairs(snapshot, without, control_plane) if without else {}
    snapshot = snapshot_after_loss(snapshot, without, now) if without else snapshot
    after = snapshot_after(snapshot, edits)
    check_spelling(after, edits)
    solved = optimize.run(after, now) if optimize else None
    result = solved.preview if solved else preview(after, now)
    report = plan_report(edits, result, find_warnings(after, edits))
    if result.contested and not solved:
        report["warnings"].append(_SOLVER_WARNING)
    report["blocked"] += (slot_with_reason(a.service, a.index, why) for a, why in waiting.items())
    if solved:
        report["optimization"] = optimization_report(solved)
    return report


def plan_report(edits: Sequence[Edit], result: Preview, warnings: Iterable[str]) -> api.Plan:
    """Returns the plan for these edits, given a preview of the cluster as they leave it."""
    action_warnings = {
        a.service: f"{a.service} {a.warning}" for a in result.actions[::-1] if a.warning
    }
    outcome = outcome_report(result)
    return {
        "changes": change_rows(edits),
        "actions": outcome["actions"],
        "placements": outcome["placements"],
        "pending": outcome["pending"],
        "blocked": outcome["blocked"],
        "warnings": [*warnings, *sorted(action_warnings.values())],
        "expect": {
            edit.subject: edit.expectation
            for edit in edits
            if edit.outcome != "unchanged" or edit.has_hidden_start
        },
    }


def check_as_planned(edits: Sequence[Edit], expected: Mapping[str, str] | None) -> None:
    """Raises Stale unless a dry run has shown all of these edits, and from the same start."""
    if expected is None:
        return
    select_planned_edits(edits, expected)
    if more := [e.subject for e in edits if e.outcome != "unchanged" and e.subject not in expected]:
        raise Stale(f"{', '.join(more)} changed after this plan was made; plan again")


def predict_consequences(snapshot: Snapshot, now: float) -> api.Consequences:
    """Returns what the leader would do next, and what would still be pending."""
    report = outcome_report(preview(snapshot, now))
    return {"actions": report["actions"], "pending": report["pending"]}


def outcome_report(result: Preview) -> api.PlanOutcome:
    views = Views(result.outcome)
    placements: list[api.PlacementRow] = []
    pending, blocked = [], []
    for service in views.sorted_services():
        placements += views.placements(service)
        reasons = views.reasons(service)
        for vacancy in views.vacancies(service):
            reason = reasons.pop(vacancy.slot, "its strategy does not settle")
            pending.append(slot_with_reason(service.key, vacancy.slot, reason))
        blocked += [slot_with_reason(service.key, i, why) for i, why in sorted(reasons.items())]
    return {
        "actions": [
            {
                "action": _VISIBLE_KINDS[action.kind],
                **slot_row(action.service, action.index),
                "host": action.host,
                "from": action.previous_host,
                "reason": action.reason,
            }
            for action in result.actions
        ],
        "placements": placements,
        "pending": pending,
        "blocked": blocked,
    }


def change_rows(edits: Iterable[Edit]) -> list[api.ChangeRow]:
    return [_change_row(edit) for edit in edits]


def _change_row(edit: Edit) -> api.ChangeRow:
    before, after = edit.before, edit.after
    if isinstance(after, Pool):
        return {"pool": after.name, "change": edit.outcome, "fields": edit.changed_fields}
    if not isinstance(after, Service):
        return {"datastore": after.name, "change": edit.outcome, "fields": edit.changed_fields}
    row: api.ServiceChange = {
        "app": after.app,
        "service": after.name,
        "state": after.state,
        "change": edit.outcome,
        "fields": edit.changed_fields,
        "version": after.version,
    }
    if after.build:
        row["digest"] = digest_of(after.build)
    if isinstance(before, Service) and before.build:
        row["previous_digest"] = digest_of(before.build)
    return row
