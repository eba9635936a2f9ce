"""Collects workers' samples, each over a stream of its own that stays open.

The leader follows every host that has work. Any other agent follows a host only for a while after
someone has asked about it. A stream costs far less than a request for each sample would, and a host
that is silent holds up no other.
"""

import asyncio
import logging
import resource
import threading
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from math import inf

import msgspec

from serviced_sched.agent.calls import AgentVerifier, RemoteAgent
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.samples import SAMPLE_INTERVAL, HostSamples, SampleReport
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import StoreUnavailable

log = logging.getLogger(__name__)

ROUTE = "/internal/samples"

_FIRST_ANSWER_WAIT = 2.0  # how long a caller waits for a host that this agent has begun to call
_LONGEST_WAIT = 10.0  # how long it waits in all, while thousands of streams are being opened
_FOLLOW_FOR = 300.0
# In a large cluster, hosts are asked to report less often, but still often enough to scale by.
_REPORTS_A_SECOND, _LONGEST_SPACING = 100, 20.0
_MAX_REPORT_BYTES = 1024**2
_MAX_PROBLEM_LENGTH = 300  # It may be the worker's own words, and each of its rows repeats it.
_LONGEST_RETRY = 30.0
# Handshakes are expensive, and a new leader has more urgent work, so few begin in each tick.
_TICK, _ASKED_PER_TICK, _OTHERS_PER_TICK = 0.1, 10, 3
_IDLE_TICK = 1.0

_decode = msgspec.json.Decoder(SampleReport).decode


@dataclass
class _Stream:
    member: Member | None  # None if the host has no live agent
    task: asyncio.Task[None] | None = None
    failures: int = 0
    due: float = -inf  # when to connect


class Collector:
    def __init__(
        self,
        name: str,
        own_report: Callable[[], SampleReport],
        cache: StoreCache,
        verifier: AgentVerifier,
        is_leading: Callable[[], bool],
        clock: Callable[[], float],
        steady: Callable[[], float],
    ) -> None:
        self._name, self._own_report, self._cache = name, own_report, cache
        self._verifier, self._is_leading = verifier, is_leading
        self._clock, self._steady = clock, steady
        self._changed = threading.Condition()  # It guards the next two.
        self._known: dict[str, tuple[HostSamples, float]] = {}  # each with when it expires
        self._asked: dict[str, float] = {}  # until when to follow each host
        self._streams: dict[str, _Stream] = {}
        self._woken = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_stopped = False

    @property
    def has_started(self) -> bool:
        return self._loop is not None

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, args=(self._loop,), name="stats", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake()

    def latest(self, hosts: Collection[str]) -> dict[str, HostSamples]:
        """Returns what is known now, with no I/O. On the leader that covers every host."""
        now, unknown = self._steady(), (HostSamples(problem="its samples are on their way"), inf)
        with self._changed:
            known = {host: self._known.get(host, unknown) for host in hosts}
        if self._name in known:
            known[self._name] = self._received(self._own_report(), 0.0)
        expired = HostSamples(problem="its host's samples are out of date")
        return {host: samples if now < end else expired for host, (samples, end) in known.items()}

    def collect(self, hosts: Collection[str]) -> dict[str, HostSamples]:
        """Like `latest`, but it first waits briefly for the hosts that were not being followed."""
        others = set(hosts) - {self._name}
        with self._changed:
            self._asked.update(dict.fromkeys(others, self._steady() + _FOLLOW_FOR))
            if self._loop and not others <= self._known.keys():
                self._wake()
                self._changed.wait_for(lambda: others <= self._known.keys(), _LONGEST_WAIT)
        return self.latest(hosts)

    def _wake(self) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._woken.set)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._manage_streams())

    async def _manage_streams(self) -> None:
        while not self._is_stopped:
            self._woken.clear()
            try:
                self._follow_only(self._hosts_to_follow())
            except StoreUnavailable:
                pass  # The streams that are open do not need the store.
            except Exception:
                log.exception("could not find the hosts to measure, and will try again")
            if self._open_some():
                await asyncio.sleep(_TICK)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), _IDLE_TICK)

    def _hosts_to_follow(self) -> dict[str, Member | None]:
        now, is_leading = self._steady(), self._is_leading()
        with self._changed:
            self._asked = {host: end for host, end in self._asked.items() if end > now}
            hosts = list(self._asked)
        if not hosts and not is_leading:  # An idle worker must not start to use its cache.
            return {}
        with self._cache.current(fresh=False) as cache:
            if is_leading:
                documents = cache.snapshot.host_assignments
                hosts += (host for host, document in documents.items() if document.assignments)
                if cache.snapshot.settings.auto_rebalance:  # It moves instances to empty hosts too.
                    hosts += cache.snapshot.hosts
            return {host: cache.agents.get(host) for host in hosts if host != self._name}

    def _follow_only(self, members: dict[str, Member | None]) -> None:
        for host, stream in list(self._streams.items()):
            if host not in members or members[host] != stream.member:
                if stream.task:
                    stream.task.cancel()
                del self._streams[host]
                with self._changed:
                    self._known.pop(host, None)
        for host, member in members.items():
            if host not in self._streams:
                self._streams[host] = _Stream(member, due=-inf if member and member.url else inf)
                if not (member and member.url):
                    self._record(host, HostSamples(problem=f"host {host} is unreachable"))

    def _open_some(self) -> bool:
        """Begins the connections that are due, and returns whether more are waiting."""
        now, streams = self._steady(), self._streams
        due = [host for host, stream in streams.items() if not stream.task and stream.due <= now]
        due.sort(key=lambda host: streams[host].due)
        asked = [host for host in due if host in self._asked][:_ASKED_PER_TICK]
        chosen = asked or due[:_OTHERS_PER_TICK]
        # The API shares out the rest of the process's open files.
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
        room -= sum(stream.task is not None for stream in streams.values())
        for number, host in enumerate(chosen):
            stream = streams[host]
            if number < room:
                stream.due = now + _IDLE_TICK
                stream.task = asyncio.create_task(self._follow(host, stream))
            else:
                self._fail(host, stream, f"agent {self._name} needs a higher limit of open files")
        return len(due) > len(chosen)

    async def _follow(self, host: str, stream: _Stream) -> None:
        """Reads one connection to its end. A worker ends it now and then, to check its caller."""
        assert stream.member
        spacing = min(max(1.0, len(self._streams) / _REPORTS_A_SECOND), _LONGEST_SPACING)
        silence, loop = 3 * max(spacing, SAMPLE_INTERVAL), asyncio.get_running_loop()
        slow = loop.call_later(_FIRST_ANSWER_WAIT, self._stop_waiting_for, host)
        worker = RemoteAgent(host, stream.member, self._verifier)
        chunks = worker.relay(ROUTE, query={"spacing": spacing})
        try:
            async with asyncio.timeout(silence) as deadline, aclosing(chunks):
                async for line in _latest_lines(chunks):
                    self._record(host, *self._received(_decode(line), spacing))
                    stream.failures = 0
                    deadline.reschedule(loop.time() + silence)
                    await asyncio.sleep(spacing / 2)  # A worker cannot keep this agent busy.
        except TimeoutError:
            self._fail(host, stream, f"agent {host} does not answer")
        except (msgspec.DecodeError, OverflowError):
            self._fail(host, stream, f"agent {host} sent samples that cannot be read")
        except SchedulerError as error:
            self._fail(host, stream, str(error)[:_MAX_PROBLEM_LENGTH])
        finally:
            slow.cancel()
            stream.task = None

    def _received(self, report: SampleReport, spacing: float) -> tuple[HostSamples, float]:
        """Samples expire once their worker has missed two rounds, as it does if Docker hangs."""
        life = 3 * report.interval + 2 * spacing - report.age
        taken = self._clock() - report.age
        samples = HostSamples(report.samples, taken, headroom=report.headroom, extra=report.extra)
        return samples, self._steady() + life

    def _stop_waiting_for(self, host: str) -> None:
        if host not in self._known:
            self._record(host, HostSamples(problem=f"agent {host} has not answered yet"))

    def _fail(self, host: str, stream: _Stream, problem: str) -> None:
        stream.due = self._steady() + min(2.0**stream.failures, _LONGEST_RETRY)
        stream.failures = min(stream.failures + 1, 10)
        self._record(host, HostSamples(problem=problem))

    def _record(self, host: str, samples: HostSamples, expires: float = inf) -> None:
        with self._changed:
            self._known[host] = samples, expires
            self._changed.notify_all()


async def _latest_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields the last whole line of each chunk. Raises OverflowError if a line is too long."""
    rest = b""
    async for chunk in chunks:
        lines, newline, rest = (rest + chunk).rpartition(b"\n")
        if len(rest) > _MAX_REPORT_BYTES:
            raise OverflowError
        if newline:
            yield lines.rpartition(b"\n")[2]
