"""The `plan` part. Decisions and their wording go to separate files."""

import json

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.operations.redundancy import check_report
from serviced_sched.planning.planner import plan
from tests.support.operations import capacity_report
from tests.surface.seeded_clusters import NOW, seeded_clusters

TIME_LIMIT = 120  # far longer than these clusters need, so no result depends on it


class Transcript:
    def __init__(self):
        self.decisions, self.reasons = [], []

    def heading(self, text):
        self.decisions.append(f"# {text}")
        self.reasons.append(f"# {text}")

    def add(self, subject, decision, *reasons):
        self.decisions.append(f"{subject} {decision}".rstrip())
        self.reasons += (f"{subject}: {reason}" for reason in reasons if reason)


def plans():
    for name, snapshot in seeded_clusters():
        out = Transcript()
        _first_step(out, snapshot)
        outcome = _preview(out, snapshot)
        _rebalance(out, outcome)
        _check(out, outcome)
        _capacity(out, outcome)
        yield f"{name}.decisions", "\n".join(out.decisions) + "\n"
        yield f"{name}.reasons", "\n".join(out.reasons) + "\n"


def _first_step(out, snapshot):
    out.heading("plan")
    step = plan(snapshot.fork(), NOW)
    _actions(out, step.actions)
    _state(out, step.documents, step.waiting, step.progress)
    out.add(
        "lost", f"{step.lost} more={step.has_more_work} new jobs={[job.kind for job in step.jobs]}"
    )


def _preview(out, snapshot):
    out.heading("preview")
    result = preview(snapshot.fork(), NOW)
    _actions(out, result.actions)
    _state(out, result.outcome.host_assignments, result.outcome.waiting, result.outcome.progress)
    out.add("contested", result.contested)
    return result.outcome


def _actions(out, actions):
    for each in actions:
        subject = f"{each.kind} {each.service}/{each.index}"
        decision = f"on {each.host} from={each.previous_host} job={each.job}"
        out.add(subject, decision, each.reason, each.warning, *each.waivers)


def _state(out, documents, waiting, progress):
    for host, document in sorted(documents.items()):
        addresses = document.addresses()
        for each in document.assignments:
            decision = (
                f"{each.service}/{each.index} {each.goal} {each.revision} claims={each.claims} "
                f"marks={each.marks} address={addresses.get(each.serial)}"
            )
            out.add(f"assigned {host}-{each.serial}", decision, each.why)
        for volume in document.volumes:
            out.add(f"volume {host}", f"{volume.id.name} {volume.users} {volume.datastore}")
    for key, entries in sorted(waiting.items()):
        # Slots are grouped by their reason, so each one is listed alone.
        for index, reason in sorted((n, each.reason) for each in entries for n in each.indexes()):
            out.add(f"waiting {key}/{index}", "", reason)
    for job, status in sorted(progress.items()):
        out.add(f"job {job}", f"{status.state} {status.done}/{status.total}", status.message)
        for each in status.blocked:
            out.add(f"job {job} blocked {each.service}/{each.index}", "", each.reason)


def _rebalance(out, snapshot):
    for consolidate in (False, True):
        out.heading(f"rebalance consolidate={consolidate}")
        result = rebalance(snapshot.fork(), NOW, consolidate=consolidate)
        for move in result.moves:
            out.add(f"move {move.service}/{move.index}", f"{move.source} to {move.target}")
        out.add("result", f"gain={result.gain:.6f} emptied={result.emptied}", *result.warnings)


def _check(out, snapshot):
    has_zones = any("zone" in host.labels for host in snapshot.hosts.values())
    for label in ("host", "zone") if has_zones else ("host",):
        out.heading(f"check by {label}")
        report = check_report(snapshot.fork(), NOW, label, TIME_LIMIT)
        out.add("losses", report["losses"], *report["warnings"])
        for failure in report["failures"]:
            subject = f"lose {failure['lose']}"
            decision = f"{failure['verdict']} unplaced={failure['unplaced']}"
            out.add(subject, decision, *failure["blocked_by"])
            for each in failure["instances"]:
                out.add(f"{subject} {each['service']}/{each['index']}", "", each["reason"])


def _capacity(out, snapshot):
    out.heading("capacity")
    pools = {host.pool for host in snapshot.hosts.values()}
    services = [key for key, each in snapshot.services.items() if each.pool in pools]
    for service in services[:2]:
        report = capacity_report(snapshot.fork(), NOW, service)
        reasons = [report.pop("blocker"), *report.pop("warnings")]
        out.add("capacity", json.dumps(report), *reasons)
