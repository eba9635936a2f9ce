"""The target's part in one move: it creates the volumes, and admits the source to fill them."""

import hmac
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.transfers.interface import Incoming, LocalVolume
from serviced_sched.agent.worker.attempts import Attempts
from serviced_sched.agent.worker.volume_locks import NameTaken, VolumeLocks
from serviced_sched.model.errors import Denied
from serviced_sched.model.storage import VolumeId
from serviced_sched.model.transfer import Contact, Transfer, TransferReport, room_needed, ticket_of
from serviced_sched.model.units import format_size
from serviced_sched.runtime.interface import RuntimeFailure


class NewVolume(NamedTuple):
    location: str
    local: LocalVolume


class Receiving:
    def __init__(
        self, transfer: Transfer, own: Contact, locks: VolumeLocks, attempts: Attempts
    ) -> None:
        self._transfer, self._own, self._locks, self._attempts = transfer, own, locks, attempts
        self._preparing: Mapping[VolumeId, NewVolume] = {}
        self._ready: Mapping[VolumeId, NewVolume] = {}
        self._taken: tuple[str, ...] = ()
        self._callers: dict[VolumeId, object] = {}  # the latest one for each volume
        self._is_closed = False

    def step(self, transfer: Transfer, volumes: Mapping[VolumeId, NewVolume], now: float) -> None:
        """`volumes` may change, as the leader chooses another location for one that is taken."""
        self._transfer = transfer
        is_prepared = self._attempts.collect(now)
        if any(each.location in self._taken for each in volumes.values()):
            return
        if is_prepared and self._preparing == volumes:
            self._ready = volumes
        if not self._ready and transfer.peer.ticket and self._attempts.may_begin(now):
            self._preparing = volumes
            self._attempts.begin([partial(self._prepare, volumes, transfer.peer.size)])

    def report(self) -> TransferReport:
        number, attempts = self._transfer.number, self._attempts
        if self._ready:
            contact = replace(self._own, ticket=self._transfer.peer.ticket)
            return TransferReport(number, "ready", contact)
        return TransferReport(
            number, "preparing", failures=attempts.failures, error=attempts.error, taken=self._taken
        )

    def admit(self, volume: VolumeId, secret: str) -> Incoming:
        """Any thread may call this. Raises Denied."""
        ticket, new = self._transfer.peer.ticket, self._ready.get(volume)
        if not (new and hmac.compare_digest(ticket_of(secret).encode(), ticket.encode())):
            raise Denied("this host expects no such data from the caller")
        self._callers[volume] = caller = object()

        def is_allowed() -> bool:
            is_current = self._callers[volume] is caller and self._transfer.peer.ticket == ticket
            return is_current and not self._is_closed

        return Incoming(new.local, self._transfer.source, is_allowed)

    def close(self) -> None:
        self._is_closed, self._ready = True, {}

    def _prepare(self, volumes: Mapping[VolumeId, NewVolume], size: int) -> None:
        """Runs in the background."""
        if not self._own.url:
            raise RuntimeFailure("its agent has no address; start it with --listen")
        for location, local in volumes.values():
            try:
                self._locks.create_locked(local, self._transfer.number, lambda: not self._is_closed)
            except NameTaken:
                self._taken = (*self._taken, location)
                return
        created = [local for _, local in volumes.values()]
        # Disks may be on several file systems, so this refuses only what surely does not fit.
        free = sum({store.room(app, mount) for store, app, mount in created})
        if free < (needed := room_needed(size)):
            # After a restart of the agent, a part of the data is there already.
            free += sum(store.measure(app, mount).size for store, app, mount in created)
        if free < needed:
            raise RuntimeFailure(
                f"it has {format_size(free)} of free disk space, and the data needs "
                f"{format_size(needed)}"
            )
