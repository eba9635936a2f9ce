"""Indexes the runs by their service, and collects the planner's edits of their statuses."""

from collections import defaultdict

from serviced_sched.model.names import is_run_key, parent_key
from serviced_sched.model.run import RunStatus
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot


class RunIndex:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        # These two hold the keys of runs, by their service's key.
        self._live: dict[str, set[str]] = {}  # those that still have a service record
        self._recorded: dict[str, set[str]] = defaultdict(set)  # those that have a status
        self._edits: dict[str, RunStatus | None] = {}
        for key in snapshot.runs:
            self._recorded[parent_key(key)].add(key)

    def set_service(self, key: str, service: Service | None) -> None:
        if not is_run_key(key):
            return
        keys = self._live.setdefault(parent := parent_key(key), set())
        (keys.add if service else keys.discard)(key)
        if not keys:
            del self._live[parent]

    def live(self, service: str | None = None) -> list[Service]:
        """Returns the runs that still have a service record: those of one service, or all."""
        groups = self._live.values() if service is None else [self._live.get(service, set())]
        return [self._snapshot.services[key] for key in sorted(k for keys in groups for k in keys)]

    def history(self, service: str) -> dict[str, RunStatus]:
        """Returns the statuses of a service's runs, by key."""
        return {key: self._snapshot.runs[key] for key in sorted(self._recorded.get(service, ()))}

    def put(self, key: str, status: RunStatus) -> None:
        if self._snapshot.runs.get(key) != status:
            self._snapshot.runs[key] = self._edits[key] = status
            self._recorded[parent_key(key)].add(key)

    def delete(self, key: str) -> None:
        self.forget(key)
        self._edits[key] = None

    def forget(self, key: str) -> None:
        """Drops a status that has been deleted from the store."""
        self._snapshot.runs.pop(key, None)
        self._recorded[parent := parent_key(key)].discard(key)
        if not self._recorded[parent]:
            del self._recorded[parent]

    def take_edits(self) -> dict[str, RunStatus | None]:
        edits, self._edits = self._edits, {}
        return edits
