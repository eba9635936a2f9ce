"""Carries out the moves of data that this host's volume records ask for, and measures its data."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.transfers.interface import Incoming, LocalVolume, Sender
from serviced_sched.agent.worker.attempts import Attempts
from serviced_sched.agent.worker.lifecycle import is_in_future
from serviced_sched.agent.worker.mounts import mount_for_record
from serviced_sched.agent.worker.receiving import NewVolume, Receiving
from serviced_sched.agent.worker.sending import Sending
from serviced_sched.agent.worker.volume_holds import VolumeHolds
from serviced_sched.agent.worker.volume_locks import VolumeLocks
from serviced_sched.model.errors import Denied, NotFound
from serviced_sched.model.storage import (
    MeasuredVolume,
    StorageReport,
    VolumeId,
    VolumeRecord,
    VolumeToMeasure,
)
from serviced_sched.model.transfer import NO_CONTACT, REPLACED, Contact, ticket_of
from serviced_sched.runtime.interface import Runtime, RuntimeFailure

_MEASURED_AT_ONCE = 4
_MAX_SIZES = 2000  # keeps a host's report within one request
# The reported free space changes only by more than this share, so that the store stays quiet.
_NOTABLE_CHANGE = 0.1
_REVIEW_LOCKS_EVERY = 600.0  # `docker volume prune` may have deleted a lock and kept its volume.


def _cannot_send(_volume: LocalVolume) -> Sender:
    raise RuntimeFailure("this agent cannot reach other hosts")


class TransferLink(NamedTuple):
    """How a worker reaches other hosts, and is reached by them."""

    own: Contact = NO_CONTACT
    make_sender: Callable[[LocalVolume], Sender] = _cannot_send
    make_secret: Callable[[], str] = lambda: ""


NO_LINK = TransferLink()


class HostTransfers:
    def __init__(
        self,
        host: str,
        runtimes: Mapping[str, Runtime],
        locks: VolumeLocks,
        executor: Executor,
        wake: Callable[[], None],
        link: TransferLink,
        earlier: StorageReport | None,
    ) -> None:
        self._host, self._runtimes, self._link, self._wake = host, runtimes, link, wake
        self.locks, self._new_attempts = locks, partial(Attempts, executor, wake)
        self.holds = VolumeHolds(wake)
        earlier = earlier or StorageReport()
        self._sizes = {each.id: each.data for each in earlier.sizes}
        self._free, self._problem = earlier.free, earlier.copy_problem
        self._records: Sequence[VolumeRecord] = ()
        self._sending: dict[int, Sending] = {}
        self._receiving: dict[int, Receiving] = {}
        self._executor, self._measuring_turns = executor, threading.Semaphore(_MEASURED_AT_ONCE)
        self._measuring: dict[VolumeId, Future[MeasuredVolume]] = {}
        self._locking = self._new_attempts()
        self._settled: set[tuple[object, ...]] = set()
        self._next_review = 0.0

    @property
    def is_active(self) -> bool:
        return bool(self._sending or self._receiving)

    def step(
        self,
        records: Sequence[VolumeRecord],
        has_stray_writer: Callable[[str], bool],
        now: float,
        *,
        is_connected: bool,
    ) -> None:
        """`has_stray_writer` says whether an app may have a container that is not assigned."""
        self._records = records
        outgoing, incoming = dict[int, list[VolumeRecord]](), dict[int, list[VolumeRecord]]()
        for record in records:
            transfer = record.transfer
            if transfer and transfer.stage != "start" and transfer.runtime in self._runtimes:
                side = incoming if record.id.move else outgoing
                side.setdefault(transfer.number, []).append(record)
        for number in self._sending.keys() - outgoing.keys():
            self._sending.pop(number).close()
        for number in self._receiving.keys() - incoming.keys():
            self._receiving.pop(number).close()
        for group in outgoing.values():
            self._step_sending(group, partial(has_stray_writer, group[0].id.app), now, is_connected)
        for group in incoming.values():
            self._step_receiving(group, now)
        self._settle_locks(now)

    def add_to(self, report: StorageReport) -> StorageReport:
        sides: list[Sending | Receiving] = [*self._sending.values(), *self._receiving.values()]
        measured = (r.id for r in self._records if r.id in self._sizes) if self._sizes else ()
        sizes = tuple(MeasuredVolume(volume, self._sizes[volume]) for volume in measured)
        return replace(
            report,
            transfers=tuple(side.report() for side in sides),
            sizes=sizes[:_MAX_SIZES],
            free=self._free,
            copy_problem=self._problem,
        )

    # Any thread may call the rest of the public methods.

    def admit(self, number: int, volume: VolumeId, secret: str) -> Incoming:
        """Lets the source of a move fill a volume. Raises Denied for any other caller."""
        if not (receiving := self._receiving.get(number)):
            raise Denied("this host expects no such data from the caller")
        return receiving.admit(volume, secret)

    def locate(self, volume: VolumeId, datastore_path: str = "") -> LocalVolume:
        """Finds a recorded volume that exists. Raises NotFound or RuntimeFailure."""
        for record in (each for each in self._records if each.id == volume):
            for local in self._in_each_runtime(replace(record, path=datastore_path or record.path)):
                if local.store.exists(local.app, local.mount):
                    return local
        raise NotFound(f"{self._host} does not have {volume}")

    def begin_measuring(self, volume: VolumeToMeasure) -> Future[MeasuredVolume]:
        """The next report has the result too, so that the leader decides as a preview did."""
        earlier = self._measuring.get(volume.id)
        if not earlier or earlier.done():
            self._measuring[volume.id] = self._executor.submit(self._measure, volume)
        return self._measuring[volume.id]

    def look_at_disk(self) -> None:
        stores = [runtime.data for _, runtime in sorted(self._runtimes.items())]
        self._problem = stores[0].copy_problem() if stores else ""
        free, before = stores[0].free_space() if stores else None, self._free
        if free is None or before is None or abs(free - before) > before * _NOTABLE_CHANGE:
            self._free = free

    def _measure(self, volume: VolumeToMeasure) -> MeasuredVolume:
        with self._measuring_turns:
            store, app, mount = self.locate(*volume)
            self._sizes[volume.id] = size = store.measure(app, mount)
        self._wake()
        return MeasuredVolume(volume.id, size)

    def _step_sending(
        self,
        group: list[VolumeRecord],
        has_stray_writer: Callable[[], bool],
        now: float,
        is_connected: bool,
    ) -> None:
        transfer, link = group[0].transfer, self._link
        assert transfer
        if not (sending := self._sending.get(transfer.number)):
            if any(map(self.holds.is_importing, group)):  # The move waits for it.
                return
            sending = self._sending[transfer.number] = Sending(
                transfer,
                {record.id: self._moving(record) for record in group},
                link.make_sender,
                link.make_secret(),
                self.locks,
                self._new_attempts(),
            )
        sending.step(transfer, has_stray_writer, now, is_connected=is_connected)
        self._sizes |= sending.sizes

    def _step_receiving(self, group: list[VolumeRecord], now: float) -> None:
        transfer = group[0].transfer
        assert transfer
        if not (receiving := self._receiving.get(transfer.number)):
            own = replace(self._link.own, attempt=ticket_of(self._link.make_secret())[:16])
            receiving = Receiving(transfer, own, self.locks, self._new_attempts())
            self._receiving[transfer.number] = receiving
        volumes = {each.id.live: NewVolume(each.location, self._moving(each)) for each in group}
        receiving.step(transfer, volumes, now)

    def _settle_locks(self, now: float) -> None:
        """Locks the old copies for good, and unlocks the data that has arrived or has stayed.

        A start would unlock that too. But data that nothing uses must not keep the lock of an
        incomplete copy, which a restored store could then have deleted.
        """
        self._locking.collect(now)
        if not is_in_future(self._next_review, now, _REVIEW_LOCKS_EVERY):
            self._next_review, self._settled = now + _REVIEW_LOCKS_EVERY, set()
        if not self._locking.may_begin(now):
            return
        moved = (r for r in self._records if (r.moved_to or r.generation) and not r.remove_by)
        if due := [each for each in moved if _lock_state(each) not in self._settled]:
            self._locking.begin([partial(self._settle, due)])

    def _settle(self, records: Collection[VolumeRecord]) -> None:
        for record in records:
            for local in self._in_each_runtime(record):
                if record.moved_to:
                    is_kept = partial(self._is_kept, record)
                    self.locks.raise_to(local, record.id.move + REPLACED, is_kept)
                else:
                    self.locks.lift_if_allowed(local)
            self._settled.add(_lock_state(record))

    def _is_kept(self, copy: VolumeRecord) -> bool:
        """Once an old copy has been removed, new data may have its name."""
        return any(each.id == copy.id and not each.remove_by for each in self._records)

    def _moving(self, record: VolumeRecord) -> LocalVolume:
        assert record.transfer
        store = self._runtimes[record.transfer.runtime].data
        return LocalVolume(store, record.id.app, mount_for_record(record, self._host))

    def _in_each_runtime(self, record: VolumeRecord) -> list[LocalVolume]:
        """A record does not say which runtime has its data."""
        if record.id.kind in ("bind", "remote") or (record.id.kind == "disk" and not record.path):
            return []
        mount = mount_for_record(record, self._host)
        return [LocalVolume(each.data, record.id.app, mount) for each in self._runtimes.values()]


def _lock_state(record: VolumeRecord) -> tuple[object, ...]:
    return record.place, record.id.move, record.generation
