"""The real `Sender`. It keeps its helpers and its connection from round to round."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.transfers.interface import Destination, LocalVolume
from serviced_sched.agent.transfers.rounds import Memory, Round
from serviced_sched.agent.transfers.target_link import TargetLink
from serviced_sched.agent.transfers.threads import start_thread
from serviced_sched.runtime.interface import RuntimeFailure, VolumeAccess

# How long a round may make no progress. Only a final one keeps a service waiting, and an earlier
# one may have gigabytes to write to disk.
STALL_SECONDS, FINAL_STALL_SECONDS = 600.0, 20.0
_CHECK_SECONDS = 0.1


class VolumeSender:
    def __init__(self, volume: LocalVolume, verifier: AgentVerifier) -> None:
        self._volume, self._verifier = volume, verifier
        self._lock = threading.Lock()
        self._is_closed = False
        self._session: _Session | None = None
        self._memory, self._remembered = Memory(), ("", 0)

    def send(
        self,
        destination: Destination,
        bandwidth: int,
        on_progress: Callable[[int], None],
        *,
        final: bool,
    ) -> None:
        if problem := self._volume.store.copy_problem():
            raise RuntimeFailure(problem)
        if self._remembered != (destination.host, destination.number):
            self._memory, self._remembered = Memory(), (destination.host, destination.number)
        session, memory, total = self._session_with(destination), self._memory, 0
        session.link.bandwidth = bandwidth

        def add_progress(size: int) -> None:
            nonlocal total
            session.note_activity()
            if size and not session.link.failure:
                on_progress(total := total + size)

        def run() -> None:
            access = session.access.result()
            Round(access, session.link, destination.host, memory, final, add_progress).run()

        try:
            session.watch(start_thread(run), FINAL_STALL_SECONDS if final else STALL_SECONDS)
        except BaseException:
            session.abandon()
            raise

    def limit(self, bandwidth: int) -> None:
        if self._session:
            self._session.link.bandwidth = bandwidth

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._session:
            self._session.close()

    def _session_with(self, destination: Destination) -> "_Session":
        with self._lock:
            if self._is_closed:
                raise RuntimeFailure("the copy was stopped")
            if old := self._session:
                if old.destination == destination and not old.link.failure:
                    return old
                old.abandon()
            self._session = _Session(self._volume, destination, self._verifier)
            return self._session


class _Session:
    """A helper on this host, and a connection to one on the target. Both start at once."""

    def __init__(
        self, volume: LocalVolume, destination: Destination, verifier: AgentVerifier
    ) -> None:
        self.destination = destination
        self._last_activity = time.monotonic()
        self.link = TargetLink(destination, verifier, self.note_activity)
        self.access: Future[VolumeAccess] = start_thread(
            lambda: volume.store.open(volume.app, volume.mount, writable=False)
        )

    def note_activity(self) -> None:
        self._last_activity = time.monotonic()

    def watch(self, work: Future[None], limit: float) -> None:
        """Waits for the work. A failure ends the wait, even if the work's own thread is stuck."""
        self.note_activity()
        while not wait([work], _CHECK_SECONDS).done:
            if self.link.failure:
                raise RuntimeFailure(self.link.failure)
            if time.monotonic() - self._last_activity > limit:
                raise RuntimeFailure(
                    f"the copy to host {self.destination.host} has made no progress for "
                    f"{limit:g} s; check the network, and the disks and Docker on both hosts"
                )
        if work.exception() and self.link.failure:
            raise RuntimeFailure(self.link.failure) from work.exception()
        work.result()

    def close(self) -> None:
        self.link.close()
        if not self.access.exception():
            self.access.result().close()

    def abandon(self) -> None:
        """Closes without waiting for a runtime that may hang."""
        self.link.close()
        start_thread(self.close)
