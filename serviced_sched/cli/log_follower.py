"""`logs --follow`: prints lines as they come, through restarts, replacements and failovers."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from serviced_sched.cli.log_reader import (
    Line,
    LinePrinter,
    LogQuery,
    LogSource,
    exit_status,
    read_lines,
)
from serviced_sched.cli.output import print_message
from serviced_sched.client import Client, Denied, NotFound, SchedulerError, Unreachable
from serviced_sched.client.connection import StreamBroken
from serviced_sched.model.logs import NANOSECONDS, parse_stamp

if TYPE_CHECKING:
    from serviced_sched.model.api import InstanceRow

_POLL_INTERVAL = 1.0
_RETRY_INTERVAL = 3.0
_AT_REST = ("completed", "exited", "standby")  # No more output comes in these states.


@dataclass
class _Stream:
    """One assignment's output, which may take several connections to read."""

    source: LogSource
    tail: int | None
    run: object = None  # the run that it was last opened for
    last: bytes = b""  # the stamp of the last line that was read
    has_lines: bool = False
    is_open: bool = False
    error: SchedulerError | None = None  # of the last connection
    retry_at: float = 0.0


class Follower:
    def __init__(self, client: Client, query: LogQuery, printer: LinePrinter) -> None:
        self._client, self._query, self._printer = client, query, printer
        self._streams: dict[str, _Stream] = {}
        self._slots: set[str] = set()
        self._has_worked = False
        # An item holds some lines, or ends a connection with None or with an error.
        self._items: queue.Queue[tuple[_Stream, list[Line] | Exception | None]] = queue.Queue(100)

    def run(self, rows: Sequence[InstanceRow], find_rows: Callable[[], list[InstanceRow]]) -> int:
        """Goes on until no instance can write any more, and returns the exit status."""
        self._open_streams(rows, self._query.tail)
        while True:
            self._print_until(time.monotonic() + _POLL_INTERVAL)
            if not (self._has_worked or self._is_reading):
                break
            try:
                rows = find_rows()
            except Unreachable:
                if not self._is_reading:
                    raise
                continue
            self._open_streams(rows, None)
            if not self._is_reading and all(row["state"] in _AT_REST for row in rows):
                break
        return exit_status([each.error for each in self._streams.values() if each.error])

    @property
    def _is_reading(self) -> bool:
        return any(stream.is_open for stream in self._streams.values())

    def _open_streams(self, rows: Sequence[InstanceRow], tail: int | None) -> None:
        for row in (row for row in rows if row["container"]):
            source = LogSource.of_instance(row)._replace(kept=True)
            stream = self._streams.setdefault(source.id, _Stream(source, tail))
            run = row["container"], row["started_at"]
            has_news = run != stream.run or row["state"] in ("running", "paused")
            if has_news and not stream.is_open and time.monotonic() >= stream.retry_at:
                stream.run, stream.is_open = run, True
                self._slots.add(source.name)
                self._printer.labelled |= len(self._slots) > 1
                threading.Thread(target=self._read, args=(stream,), daemon=True).start()

    def _print_until(self, deadline: float) -> None:
        while (seconds := deadline - time.monotonic()) > 0:
            try:
                stream, item = self._items.get(timeout=seconds)
            except queue.Empty:
                return
            if isinstance(item, list):
                self._has_worked, stream.error = True, None
                self._printer.print(item)
            elif item is None or (
                isinstance(item, SchedulerError) and not isinstance(item, Denied)
            ):
                self._close(stream, item)
            else:
                raise item

    def _close(self, stream: _Stream, error: SchedulerError | None) -> None:
        stream.is_open = False
        self._has_worked |= error is None or isinstance(error, StreamBroken)
        if isinstance(error, NotFound) and self._has_worked:
            error = None  # The container has gone since it was listed.
        if isinstance(error, StreamBroken):
            print_message("warning", f"{stream.source.name}: {error}; connecting again")
        elif error:
            stream.retry_at = time.monotonic() + _RETRY_INTERVAL
            if not stream.error or isinstance(stream.error, StreamBroken):
                print_message("error", f"{stream.source.name}: {error}")
        stream.error = error

    def _read(self, stream: _Stream) -> None:
        try:
            if stream.tail == 0 and not stream.has_lines:  # This finds where "from now on" is.
                for lines in read_lines(self._client, stream.source, LogQuery(1, timestamps=True)):
                    stream.last, stream.has_lines = lines[-1].stamp, True
                stream.tail = 0 if stream.has_lines and not stream.last else None
            # The second read gets the last words of a container that was removed as it ended.
            for follow in (True, False):
                for lines in self._read_new_lines(stream, follow):
                    self._items.put((stream, lines))
        except Exception as error:
            self._items.put((stream, error))
        else:
            self._items.put((stream, None))

    def _read_new_lines(self, stream: _Stream, follow: bool) -> Iterator[list[Line]]:
        query, seen = LogQuery(stream.tail, follow, self._query.since, True), stream.last
        if seen:
            query = query._replace(tail=None, since=parse_stamp(seen) // NANOSECONDS)
        elif stream.has_lines:  # An agent of version 0.1.0 gives no times to go on from.
            query = query._replace(tail=0)
        for lines in read_lines(self._client, stream.source, query):
            if new := [line for line in lines if line.stamp > seen or not seen]:
                stream.last, stream.has_lines = max(stream.last, new[-1].stamp), True
                yield new
