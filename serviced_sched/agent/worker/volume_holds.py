"""Keeps instances from starting on a volume while it is being exported or imported.

A hold ends with the agent, as its export or import does. What an interrupted import leaves behind
is guarded by a lock instead; see `volume_locks.py`.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from serviced_sched.model.errors import Blocked
from serviced_sched.model.storage import Instance, VolumeRecord

Purpose = Literal["export", "live export", "import"]

_PATIENCE = 60.0  # for a start that is under way, the leader, or an earlier hold's clean-up


@dataclass(eq=False)
class Hold:
    record: VolumeRecord
    purpose: Purpose
    paused_users: int = 0  # the cluster's own paused instances that mount the volume
    is_ending: bool = False
    granted: threading.Event = field(default_factory=threading.Event)


class VolumeHolds:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._changed = wake, threading.Condition()
        self._holds: tuple[Hold, ...] = ()
        self._records: Sequence[VolumeRecord] = ()

    # Any thread may call these.

    def take(self, record: VolumeRecord, purpose: Purpose) -> Hold:
        """Returns once no instance is starting on the volume, and none will. Raises Blocked."""
        hold = Hold(record, purpose)

        def rivals() -> list[Hold]:
            return [each for each in self._on(record) if "import" in (purpose, each.purpose)]

        with self._changed:
            self._changed.wait_for(lambda: not any(each.is_ending for each in rivals()), _PATIENCE)
            if others := rivals():
                raise Blocked(f"another {others[0].purpose} of {record.id} is under way")
            self._holds = (*self._holds, hold)
        self._wake()
        if not hold.granted.wait(_PATIENCE):
            self.release(hold)
            if purpose == "import" and not self.find_record(record):
                raise Blocked(f"the leader has not recorded {record.id} here; see `volume list`")
            raise Blocked(f"an instance is starting on {record.id}; try again")
        return hold

    def release(self, hold: Hold) -> None:
        with self._changed:
            self._holds = tuple(each for each in self._holds if each is not hold)
            self._changed.notify_all()
        self._wake()

    def find_record(self, record: VolumeRecord) -> VolumeRecord | None:
        """Returns this host's present record of the same data, if that data should exist."""
        return next((r for r in self._records if r.place == record.place and r.exists), None)

    # The worker's loop calls these.

    def step(
        self,
        records: Sequence[VolumeRecord],
        find_starting: Callable[[], Collection[Instance]],
        find_paused: Callable[[], Collection[Instance]],
    ) -> None:
        """Grants the holds. Call it before deciding which instances to start."""
        self._records = records
        for hold in self._holds:
            users = self._users_of(hold)
            hold.paused_users = sum(instance in users for instance in find_paused())
            is_known = hold.purpose != "import" or self.find_record(hold.record)
            if is_known and (hold.purpose == "live export" or users.isdisjoint(find_starting())):
                hold.granted.set()

    def why_waiting(self, instance: Instance) -> str:
        """Returns why the instance may neither start nor resume, or ""."""
        for hold in self._holds:
            if hold.purpose != "live export" and instance in self._users_of(hold):
                return f"waiting for the {hold.purpose} of {hold.record.id} to end"
        return ""

    def is_importing(self, record: VolumeRecord) -> bool:
        return any(hold.purpose == "import" for hold in self._on(record))

    def _on(self, record: VolumeRecord) -> list[Hold]:
        return [hold for hold in self._holds if _data_of(hold.record) == _data_of(record)]

    def _users_of(self, hold: Hold) -> set[Instance]:
        same = (record for record in self._records if _data_of(record) == _data_of(hold.record))
        return {user for record in same for user in record.users}


def _data_of(record: VolumeRecord) -> tuple[str, ...]:
    """Several apps may mount one Docker volume by its name."""
    return record.place[1:] if record.id.kind == "docker" else record.place
