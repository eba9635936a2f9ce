"""A service's versions, and what going back to one would do, as JSON."""

from serviced_sched.api.previews import edits_report
from serviced_sched.api.views import Json
from serviced_sched.model.builds import digest_of
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning import intents, versions
from serviced_sched.planning.intents import Edit, find_service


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
