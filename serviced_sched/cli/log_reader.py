"""Reads the logs of some containers, and prints their lines in the order of their times."""

from __future__ import annotations

import heapq
import json
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, Self

from serviced_sched.cli.output import Format, print_json, print_line, print_message
from serviced_sched.cli.tables import format_service
from serviced_sched.client import Client, NotFound, SchedulerError
from serviced_sched.model.logs import NANOSECONDS, parse_stamp, split_stamp
from serviced_sched.model.names import run_name

if TYPE_CHECKING:
    from serviced_sched.model.api import AttemptRow, InstanceRow, LogRow, RunRow

_READS_AT_ONCE = 16
_LINES_AT_ONCE = 500


class LogSource(NamedTuple):
    """One container. With `kept`, its output is read even if it has been removed."""

    app: str
    service: str
    slot: int
    host: str
    id: str
    kept: bool = False
    number: int | None = None

    @classmethod
    def of_instance(cls, row: InstanceRow) -> Self:
        assert row["host"]  # Only a pending instance has no host and no id.
        assert row["id"]
        return cls(row["app"], row["service"], row["index"], row["host"], row["id"])

    @classmethod
    def of_log(cls, row: LogRow) -> Self:
        where = row["host"], row["id"]
        return cls(row["app"], row["service"], row["index"], *where, True, row["number"])

    @classmethod
    def of_attempt(cls, run: RunRow, row: AttemptRow) -> Self:
        assert row["host"]  # Only a task that waits for a host has none, and no id.
        assert row["id"]
        service = run_name(run["service"], run["number"])
        return cls(run["app"], service, row["index"], row["host"], row["id"], kept=True)

    @property
    def name(self) -> str:
        return f"{format_service(self.app, self.service)}/{self.slot}"


class LogQuery(NamedTuple):
    tail: int | None = None
    follow: bool = False
    since: float | None = None
    timestamps: bool = False


class Line(NamedTuple):
    stamp: bytes  # empty if the agent gave none
    text: bytes
    source: LogSource


class LinePrinter:
    """Writes the exact bytes to a file or a pipe, and escapes control characters on a terminal."""

    def __init__(self, query: LogQuery, output: Format, labelled: bool) -> None:
        self._query, self._output, self.labelled = query, output, labelled

    def print(self, lines: Iterable[Line]) -> None:
        if self._output is Format.json:
            for line in lines:
                print_line(json.dumps(self.as_json(line)))
        elif sys.stdout.isatty():
            for line in lines:
                print_line(self._prefix(line).decode() + decode_for_terminal(line.text))
        else:
            sys.stdout.buffer.writelines(self._prefix(each) + each.text + b"\n" for each in lines)
            sys.stdout.buffer.flush()

    def as_json(self, line: Line) -> dict[str, object]:
        source, text = line.source, line.text.decode(errors="replace")
        row: dict[str, object] = {"app": source.app, "service": source.service}
        row["index"] = source.slot
        if self._query.timestamps:
            row["time"] = parse_stamp(line.stamp) / NANOSECONDS if line.stamp else None
        return row | {"host": source.host, "line": text}

    def _prefix(self, line: Line) -> bytes:
        label = f"{line.source.name} | ".encode() if self.labelled else b""
        return label + line.stamp if self._query.timestamps else label


def decode_for_terminal(text: bytes) -> str:
    return text.removesuffix(b"\r").decode(errors="backslashreplace").expandtabs()


def print_logs(
    client: Client,
    sources: Sequence[LogSource],
    query: LogQuery,
    output: Format,
    *,
    labelled: bool = False,
) -> int:
    """Prints what the containers have written so far, and returns the exit status.

    A log that fails is reported, and hides no other. Several logs are always labelled.
    """
    printer, failures = LinePrinter(query, output, labelled or len(sources) > 1), []

    def read(source: LogSource) -> Iterator[list[Line]]:
        try:
            wanted = query._replace(timestamps=query.timestamps or len(sources) > 1)
            yield from read_lines(client, source, wanted)
        except SchedulerError as error:
            print_message("error", f"{source.name}: {error}")
            failures.append(error)

    batches = read(sources[0]) if len(sources) == 1 else _merge(sources, read)
    if output is Format.json:
        print_json([printer.as_json(line) for batch in batches for line in batch])
    else:
        for batch in batches:
            printer.print(batch)
    return exit_status(failures)


def exit_status(failures: Sequence[SchedulerError]) -> int:
    return 3 if any(not isinstance(each, NotFound) for each in failures) else int(bool(failures))


def read_lines(client: Client, source: LogSource, query: LogQuery) -> Iterator[list[Line]]:
    chunks = client.logs(source.id, **query._asdict(), kept=source.kept, number=source.number)
    for lines in _split_lines(chunks):
        if query.timestamps:
            yield [Line(*split_stamp(line), source) for line in lines]
        else:
            yield [Line(b"", line, source) for line in lines]


def _merge(
    sources: Sequence[LogSource], read: Callable[[LogSource], Iterator[list[Line]]]
) -> Iterator[list[Line]]:
    """Logs can be large and many. So a few are fetched at a time, into one temporary file."""
    places: dict[LogSource, list[tuple[int, int]]] = {source: [] for source in sources}
    waiting, lock = iter(places), threading.Lock()
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    with tempfile.TemporaryFile() as file:

        def fetch() -> None:
            try:
                for source in waiting:
                    for batch in read(source):
                        data = b"\n".join(line.stamp + line.text for line in batch)
                        with lock:
                            places[source].append((file.tell(), file.write(data)))
            except Exception as error:
                outcomes.put(error)
            outcomes.put(None)

        def replay(source: LogSource) -> Iterator[Line]:
            for offset, size in places[source]:
                for line in os.pread(file.fileno(), size, offset).split(b"\n"):
                    yield Line(*split_stamp(line), source)

        for _ in range(_READS_AT_ONCE):  # Ctrl-C must not wait for them, as it would for a pool.
            threading.Thread(target=fetch, daemon=True).start()
        for _ in range(_READS_AT_ONCE):
            if error := outcomes.get():
                raise error
        file.flush()
        merged = heapq.merge(*map(replay, places), key=lambda line: line.stamp)
        while batch := list(islice(merged, _LINES_AT_ONCE)):
            yield batch


def _split_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        if b"\n" in chunk:
            *complete, rest = bytes(pending).split(b"\n")
            pending[:] = rest
            yield complete
    if pending:
        yield [bytes(pending)]
