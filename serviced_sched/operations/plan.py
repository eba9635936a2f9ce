"""A request for exact placement, and its outcome as JSON.

What applying would do, as JSON. The API and `--cluster FILE` share this.

A service's versions, and what going back to one would do, as JSON.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from serviced_sched.analysis.optimize import Optimization, optimize
from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.redundancy_check import after_losing, held_up
from serviced_sched.analysis.solver.solve import Aim
from serviced_sched.model.builds import digest_of
from serviced_sched.model.definitions import Definitions, kind_of
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import edits as intents
from serviced_sched.operations.checks.spelling import check_spelling
from serviced_sched.operations.edits import Edit, find_service
from serviced_sched.operations.listings.views import Json, Views, slot
from serviced_sched.operations.warnings import advice
from serviced_sched.planning import versions


class Optimize(NamedTuple):
    time_limit: float
    fewest_hosts: bool = False

    def run(self, snapshot: Snapshot, now: float) -> Optimization:
        aim: Aim = "fewest-hosts" if self.fewest_hosts else "strategies"
        return optimize(snapshot, now, self.time_limit, aim)


def optimization_report(result: Optimization) -> Json:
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


_CONTESTED = (
    "another arrangement may fit more, so the leader will try the solver, and may place instances "
    "differently; see what it finds with --optimize"
)


def plan_report(
    snapshot: Snapshot,
    definitions: Definitions,
    prune: bool,
    now: float,
    optimize: Optimize | None = None,
    without: Sequence[str] = (),
) -> Json:
    edits = intents.apply(snapshot, definitions, prune, now)
    return edits_report(snapshot, edits, now, optimize, without)


def edits_report(
    snapshot: Snapshot,
    edits: Sequence[intents.Edit],
    now: float,
    optimize: Optimize | None = None,
    without: Sequence[str] = (),
    schedulers: Collection[str] = (),
) -> Json:
    waiting = held_up(snapshot, without, schedulers) if without else {}
    snapshot = after_losing(snapshot, without, now) if without else snapshot
    after = intents.edited(snapshot, edits)
    check_spelling(after, edits)
    solved = optimize.run(after, now) if optimize else None
    result = solved.preview if solved else preview(after, now)
    cautions = {a.service: f"{a.service} {a.warning}" for a in result.actions[::-1] if a.warning}
    contested = [_CONTESTED] * (result.contested and not solved)
    outcome = outcome_report(result)
    outcome["blocked"] += (
        slot(assignment.service, assignment.index) | {"reason": why}
        for assignment, why in waiting.items()
    )
    return (
        {"changes": changes(edits)}
        | outcome
        | {
            "warnings": [*advice(after, edits), *sorted(cautions.values()), *contested],
            "expect": {edit.subject: edit.basis for edit in edits if edit.outcome != "unchanged"},
        }
        | ({"optimization": optimization_report(solved)} if solved else {})
    )


def consequences(snapshot: Snapshot, now: float) -> Json:
    """What the leader would do next, and what would still be pending."""
    report = outcome_report(preview(snapshot, now))
    return {"actions": report["actions"], "pending": report["pending"]}


def outcome_report(result: Preview) -> Json:
    views = Views(result.outcome)
    placements: list[Json] = []
    pending, blocked = [], []
    for service in views.select():
        placements += views.placements(service)
        reasons = views.reasons(service)
        for vacancy in views.vacancies(service):
            reason = reasons.pop(vacancy.slot, "its strategy does not settle")
            pending.append(slot(service.key, vacancy.slot) | {"reason": reason})
        blocked += [slot(service.key, i) | {"reason": why} for i, why in sorted(reasons.items())]
    return {
        "actions": [
            {"action": action.kind}
            | slot(action.service, action.index)
            | {"host": action.host, "from": action.previous_host, "reason": action.reason}
            for action in result.actions
        ],
        "placements": placements,
        "pending": pending,
        "blocked": blocked,
    }


def changes(edits: Iterable[intents.Edit]) -> list[Json]:
    return [
        (
            {kind_of(edit.after): edit.after.name}
            if not isinstance(edit.after, Service)
            else {"app": edit.after.app, "service": edit.after.name, "state": edit.after.state}
        )
        | {"change": edit.outcome, "fields": edit.changed_fields}
        | ({"version": edit.after.version} if isinstance(edit.after, Service) else {})
        | (_digests(edit) if isinstance(edit.after, Service) else {})
        for edit in edits
    ]


def _digests(edit: intents.Edit) -> Json:
    sides = {"digest": edit.after, "previous_digest": edit.before}
    return {
        key: digest_of(s.build) for key, s in sides.items() if isinstance(s, Service) and s.build
    }


def history_report(snapshot: Snapshot, name: str) -> list[Json]:
    service = find_service(snapshot, name)
    kept = snapshot.versions(service)
    return [
        {
            "version": each.version,
            "current": each is service,
            "applied": each.applied,
            "revision": each.revision,
            "image": each.task.image,
            "digest": digest_of(each.build) or None,
            "fields": [
                field
                for field in Edit(before, each).changed_fields
                if field not in ("instances", "state", "restarts")
            ],
            "restores": each.restores or None,
            "note": versions.describe(each),
        }
        for before, each in zip([None, *kept], kept, strict=False)
    ]


def rollback_report(snapshot: Snapshot, name: str, version: int | None, now: float) -> Json:
    edit = intents.rollback(snapshot, find_service(snapshot, name), version, now)
    return edits_report(snapshot, [edit], now)
