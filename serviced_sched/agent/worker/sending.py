"""The source's part in one move: it measures the data, sends it in rounds, and seals it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import ceil, inf

from serviced_sched.agent.transfers.interface import Destination, LocalVolume, Sender
from serviced_sched.agent.worker.attempts import Attempts
from serviced_sched.agent.worker.lifecycle import is_in_future
from serviced_sched.agent.worker.volume_locks import VolumeLocks
from serviced_sched.model.storage import VolumeId
from serviced_sched.model.transfer import (
    SEALED,
    Contact,
    DataSize,
    Transfer,
    TransferReport,
    TransferState,
    ticket_of,
)
from serviced_sched.runtime.common import missing_data
from serviced_sched.runtime.interface import RuntimeFailure

_VOLUMES_AT_ONCE = 4
# The instances may stop once a round is this short, in seconds, or rounds no longer get shorter.
_SHORT_ROUND, _WORTHWHILE_SHARE, _MAX_ROUNDS = 2.0, 0.7, 5
# If they cannot stop yet, further rounds keep the copy fresh. These take a fifth of the time.
_MIN_REST, _MAX_REST, _REST_PER_SECOND = 10.0, 600.0, 4
# Failures are not "in a row" if this share of the data has arrived between them.
_NOTABLE_SHARE = 0.01


def _is_nearly_copied(rounds: Sequence[float]) -> bool:
    """Whether a further round would hardly shorten the final one, given each round's seconds."""
    has_stalled = len(rounds) > 1 and rounds[-1] > _WORTHWHILE_SHARE * rounds[-2]
    return rounds[-1] <= _SHORT_ROUND or has_stalled or len(rounds) >= _MAX_ROUNDS


class Sending:
    def __init__(
        self,
        transfer: Transfer,
        volumes: Mapping[VolumeId, LocalVolume],
        make_sender: Callable[[LocalVolume], Sender],
        secret: str,
        locks: VolumeLocks,
        attempts: Attempts,
    ) -> None:
        """It trusts no report of an earlier agent, which a restore may have brought back.

        It cannot spoil a final copy that the leader is about to switch to. The target admits its
        new secret only after the leader has seen that it is starting over.
        """
        self.sizes: dict[VolumeId, DataSize] = {}
        self._transfer, self._volumes, self._secret = transfer, volumes, secret
        self._locks, self._attempts = locks, attempts
        self._senders = {volume: make_sender(local) for volume, local in volumes.items()}
        self._state: TransferState = "measuring"
        self._sent = dict.fromkeys(volumes, 0)
        self._rounds: list[float] = []
        self._began, self._next_round, self._is_final = 0.0, -inf, False
        self._is_closed = False
        self._in_flight: set[VolumeId] = set()
        self._sent_at_failure, self._was_connected = 0, True

    def step(
        self,
        transfer: Transfer,
        has_stray_writer: Callable[[], bool],
        now: float,
        *,
        is_connected: bool,
    ) -> None:
        """`is_connected` says whether this host reaches the store."""
        has_progressed = self._bytes_sent - self._sent_at_failure > self._size * _NOTABLE_SHARE
        if has_progressed and not self._is_final:
            self._attempts.forget_failures()
        failures = self._attempts.failures
        if self._attempts.collect(now):
            self._advance(now)
        elif self._attempts.failures > failures:
            self._sent_at_failure = self._bytes_sent
        is_new_step = (transfer.stage, transfer.peer) != (self._transfer.stage, self._transfer.peer)
        # The leader waits for a source that is cut off, so what failed meanwhile does not count.
        has_returned = is_connected and not self._was_connected
        if is_new_step or has_returned:
            self._attempts.forget_failures()
        self._transfer, self._was_connected = transfer, is_connected
        for sender in self._senders.values():
            sender.limit(self._bandwidth_of_each)
        if self._state == "done" or not self._attempts.may_begin(now):
            return
        is_expected = transfer.peer.url and transfer.peer.ticket == ticket_of(self._secret)
        is_resting = is_in_future(self._next_round, now, _MAX_REST)
        if self._state == "measuring":
            self._begin(self._measure, now)
        elif is_expected and transfer.stage == "final" and not has_stray_writer():
            self._is_final = True
            self._begin(self._send_last_changes, now)
        elif is_expected and transfer.stage == "copy" and not is_resting:
            self._begin(self._send, now)

    def report(self) -> TransferReport:
        size = self._size
        return TransferReport(
            self._transfer.number,
            self._state,
            Contact() if self._state == "measuring" else Contact(ticket_of(self._secret), size),
            sent=self._bytes_sent,
            stage=self._transfer.stage,
            failures=self._attempts.failures,
            error=self._attempts.error,
        )

    def close(self) -> None:
        self._is_closed = True
        for sender in self._senders.values():
            self._attempts.run_aside(sender.close)

    @property
    def _size(self) -> int:
        return DataSize.total(self.sizes.values()).size if self._state != "measuring" else 0

    @property
    def _bytes_sent(self) -> int:
        has_all = self._rounds or self._state == "done"
        return self._size if has_all else min(sum(self._sent.values()), self._size)

    @property
    def _bandwidth_of_each(self) -> int:
        """A limit may be set in the middle of a round that sends several volumes at once."""
        return ceil(self._transfer.bandwidth / max(len(self._in_flight), 1))

    def _advance(self, now: float) -> None:
        if self._state == "measuring":
            self._state = "copying"
        elif self._is_final:
            self._state = "done"
            self.close()
        else:
            self._rounds = [*self._rounds[-_MAX_ROUNDS:], seconds := max(now - self._began, 0)]
            if self._state == "copied" or _is_nearly_copied(self._rounds):
                self._state = "copied"
                self._next_round = now + min(max(_MIN_REST, _REST_PER_SECOND * seconds), _MAX_REST)

    def _begin(self, work: Callable[[VolumeId], None], now: float) -> None:
        def work_on(volumes: Sequence[VolumeId]) -> None:
            for volume in volumes:
                work(volume)

        # The limit on the bandwidth is for all the volumes together.
        lanes, every = 1 if self._transfer.bandwidth else _VOLUMES_AT_ONCE, list(self._volumes)
        self._began = now
        self._attempts.begin(partial(work_on, every[n::lanes]) for n in range(lanes) if every[n:])

    # These run in the background.

    def _measure(self, volume: VolumeId) -> None:
        store, app, mount = local = self._volumes[volume]
        # A seal in an earlier stage means that a restored store has forgotten the rest of the move.
        own_seal = self._transfer.number + SEALED if self._transfer.stage == "final" else 0
        self._locks.open_for_use(local, except_for=own_seal)
        if not store.exists(app, mount):
            raise missing_data(str(volume))
        self.sizes[volume] = store.measure(app, mount)

    def _send_last_changes(self, volume: VolumeId) -> None:
        store, app, mount = local = self._volumes[volume]
        self._locks.raise_to(local, self._transfer.number + SEALED, lambda: not self._is_closed)
        if users := store.running_users(app, mount):
            raise RuntimeFailure(f"container {users[0]} is still using {volume}; stop it")
        self._send(volume)

    def _send(self, volume: VolumeId) -> None:
        def note_progress(sent: int) -> None:
            self._sent[volume] = max(self._sent[volume], sent)

        transfer, (store, app, mount) = self._transfer, self._volumes[volume]
        if not store.exists(app, mount):  # An empty stand-in would wipe the target's copy.
            raise missing_data(str(volume))
        to = Destination(transfer.target, transfer.peer, transfer.number, volume, self._secret)
        self._in_flight.add(volume)
        try:
            sender = self._senders[volume]
            sender.send(to, self._bandwidth_of_each, note_progress, final=self._is_final)
        finally:
            self._in_flight.remove(volume)
