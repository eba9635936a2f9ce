"""A snapshot file, answering the client's questions through the API's own views."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from serviced_sched.api.previews import plan_report
from serviced_sched.api.views import Views
from serviced_sched.cli.output import warn_of
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.planning import planner
from serviced_sched.planning.validation import check_changes


class SnapshotFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._snapshot, self._now, warnings = load_snapshot(path)
        warn_of(warnings)
        try:
            check_changes(
                self._snapshot, self._snapshot.services.values(), self._snapshot.pools.values()
            )
        except BadInput as error:
            raise BadInput(*(Problem(p.message, str(path)) for p in error.problems)) from None

    @cached_property
    def _views(self) -> Views:
        """With the reasons that a leader would give for what waits."""
        snapshot = self._snapshot.fork()
        snapshot.waiting = planner.plan(snapshot, self._now).waiting
        return Views(snapshot)

    def status(self) -> Any:
        return {"leader": None, "store": str(self._path), "agents": []} | self._views.counts()

    def hosts(self) -> Any:
        return self._views.hosts()

    def services(self, *names: str, app: str | None = None) -> Any:
        return self._views.services(self._views.select(names, app))

    def instances(self, *services: str, app: str | None = None) -> Any:
        return self._views.instances(self._views.select(services, app))

    def snapshot(self) -> Any:
        return snapshot_document(self._snapshot, self._now)

    def plan(self, definitions: Mapping[str, Any], *, prune: bool = False) -> Any:
        return plan_report(self._snapshot, parse_definitions(definitions), prune, self._now)
