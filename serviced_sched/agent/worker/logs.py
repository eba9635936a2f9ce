"""Reads a copy's output with the time of each line, and keeps its end when the copy is removed."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.worker.kept_logs import KeptLogs, is_same_container
from serviced_sched.agent.worker.secrets import MaskedLogs
from serviced_sched.model.logs import NANOSECONDS, STAMP_BYTES, KeptLog, format_stamp, has_failed
from serviced_sched.model.report import AssignmentReport
from serviced_sched.runtime.interface import (
    CopyRef,
    Observed,
    Runtime,
    RuntimeFailure,
    TimedOutput,
)

log = logging.getLogger(__name__)

# The output is read twice. The last lines matter most and come quickly, so they get the longer
# wait. Each pair is a number of lines, and the seconds for which a removal waits for them.
_READS = ((200, 5.0), (5000, 1.0))


class LogOptions(NamedTuple):
    tail: int | None = None
    follow: bool = False
    since: float | None = None
    timestamps: bool = False

    @property
    def since_nanoseconds(self) -> int:
        return int((self.since or 0) * NANOSECONDS)


def read_live(
    source: MaskedLogs, ref: CopyRef, options: LogOptions
) -> Generator[bytes, None, None]:
    if not (options.since or options.timestamps):
        yield from source.logs(ref, options.tail, options.follow)
        return
    lines = _LineStamper(options.since_nanoseconds, options.timestamps)
    with closing(source.timed_logs(ref, options.tail, options.follow, options.since)) as batches:
        yield from map(lines.feed, batches)


def select_kept_lines(stamped: bytes, options: LogOptions) -> bytes:
    lines = _split_lines(stamped)
    if options.tail is not None:
        lines = lines[max(0, len(lines) - options.tail) :]
    first, start = format_stamp(options.since_nanoseconds), 0 if options.timestamps else STAMP_BYTES
    return b"".join(line[start:] for line in lines if line >= first)


class _LineStamper:
    """Gives each line the time of its first byte, and drops the lines that began too early."""

    def __init__(self, since: int, writes_stamps: bool) -> None:
        self._since, self._writes_stamps = since, writes_stamps
        self._is_within_line = self._is_dropping = False

    def feed(self, batch: Iterable[TimedOutput]) -> bytes:
        pieces = []
        for time, data in batch:
            for line in _split_lines(data):
                if not self._is_within_line:
                    self._is_dropping = time < self._since
                    if self._writes_stamps and not self._is_dropping:
                        pieces.append(format_stamp(time))
                if not self._is_dropping:
                    pieces.append(line)
                self._is_within_line = not line.endswith(b"\n")
        return b"".join(pieces)


def _split_lines(data: bytes) -> list[bytes]:
    """Unlike `splitlines`, this ends no line at a carriage return."""
    *whole, rest = data.split(b"\n")
    return [line + b"\n" for line in whole] + ([rest] if rest else [])


class LogKeeper:
    """Removes copies, and keeps their output. Nothing that goes wrong with that fails a removal."""

    def __init__(self, kept: KeptLogs, clock: Callable[[], float]) -> None:
        self._kept, self._clock = kept, clock

    def remove(
        self,
        runtime: Runtime,
        source: MaskedLogs,
        seen: Observed,
        revision: str = "",
        report: AssignmentReport | None = None,
    ) -> None:
        """A copy that is no longer assigned has no revision and no report."""
        runtime.stop(seen.ref)
        exit_code = report.exit_code if report else seen.exit_code
        summary = KeptLog(
            *seen.ref,
            ended_at=self._clock(),
            container=seen.id,
            revision=revision,
            started_at=seen.started_at,
            exit_code=exit_code,
            failed=has_failed(report) if report else bool(exit_code),
            was_lost=report is None,
        )
        # The work is on a thread of its own, so that a hung disk or log driver is left behind.
        finished, is_late = threading.Semaphore(0), threading.Event()
        arguments = source, seen, summary, finished, is_late
        thread = threading.Thread(target=self._keep, args=arguments, name="keep-log", daemon=True)
        try:
            thread.start()
            all(finished.acquire(timeout=seconds) for _, seconds in _READS)
        except RuntimeError as error:  # No more threads can be started.
            _warn(seen.ref, error)
        is_late.set()
        runtime.remove(seen.ref)

    def _keep(
        self,
        source: MaskedLogs,
        seen: Observed,
        summary: KeptLog,
        finished: threading.Semaphore,
        is_late: threading.Event,
    ) -> None:
        try:
            if self._kept.find(lambda each: is_same_container(each, summary)):
                return  # An earlier removal kept it, and then failed.
            # Even with no output, `--previous` must not take an older container for this one.
            self._kept.save(replace(summary, is_complete=seen.state == "created"), b"")
            for tail, _ in _READS if seen.state != "created" else ():
                lines, count, is_cut = self._read_end(source, seen.ref, tail, is_late)
                # A copy that is being deleted may have lost its last lines, or its secrets to mask.
                if is_late.is_set():
                    return
                self._kept.save(replace(summary, is_complete=count < tail and not is_cut), lines)
                if count < tail or is_cut:
                    return
                finished.release()
        except (RuntimeFailure, OSError) as error:
            _warn(seen.ref, error)
        finally:
            finished.release(len(_READS))

    def _read_end(
        self, source: MaskedLogs, ref: CopyRef, tail: int, is_late: threading.Event
    ) -> tuple[bytes, int, bool]:
        """Returns the stamped lines that fit, how much of `tail` was used, and if any were cut."""
        most, stamper = self._kept.max_log_bytes, _LineStamper(0, writes_stamps=True)
        end, count, is_cut = b"", 0, False
        with closing(source.timed_logs(ref, tail, False, None)) as batches:
            for batch in batches:
                if is_late.is_set():
                    break
                lines = stamper.feed(batch)
                # Docker counts each part of a very long line as a line.
                count += max(len(batch), lines.count(b"\n"))
                if len(end := end + lines) > most:
                    end, is_cut = _last_lines(end, most), True
        return end, count, is_cut


def _last_lines(stamped: bytes, most: int) -> bytes:
    """Returns the whole lines within the last `most` bytes, or else the end of the last line."""
    if (newline := stamped.find(b"\n", len(stamped) - most - 1, len(stamped) - 1)) >= 0:
        return stamped[newline + 1 :]
    start = stamped.rfind(b"\n", 0, len(stamped) - 1) + 1
    return stamped[start : start + STAMP_BYTES] + stamped[len(stamped) - most + STAMP_BYTES :]


def _warn(ref: CopyRef, error: Exception) -> None:
    log.warning("%s/%d: its output could not be kept: %s", ref.service, ref.slot, error)
