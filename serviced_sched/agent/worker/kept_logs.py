"""The folder in which a worker keeps the output of the containers that it has removed.

Each log is one private file. Its first line is a `KeptLog`, and the rest is stamped, masked output.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from serviced_sched.model.logs import KeptLog
from serviced_sched.model.names import is_run_key, parent_key, split_key

MAX_LOG_BYTES = 1024**2
KEPT_PER_SLOT = 5
_MIN_CHARGE = 16 * 1024  # Each log counts as at least this much, which limits the number of files.
_MAX_HEADER_BYTES = 4096


def kept_logs_folder(data_dir: Path, host: str) -> Path:
    return data_dir / f"{host}.logs"


class KeptLogs:
    """Any thread may call it. It reads its folder when it is first used."""

    def __init__(self, folder: Path, cluster: str, limit: int) -> None:
        self._folder, self._cluster, self.limit = folder, cluster, limit
        self._lock = threading.Lock()
        self._loaded: list[KeptLog] | None = None  # oldest first

    @property
    def max_log_bytes(self) -> int:
        """One log must leave room for others, even under a small limit."""
        return min(MAX_LOG_BYTES, self.limit // 4)

    def load(self) -> None:
        """Reads the folder now, and deletes what is over the limit."""
        with self._lock:
            self._logs()

    def find(self, is_wanted: Callable[[KeptLog], object]) -> list[KeptLog]:
        """Returns the matching logs, oldest first."""
        with self._lock:
            return list(filter(is_wanted, self._logs()))

    def read(self, kept: KeptLog) -> bytes | None:
        """Returns the stamped lines, or None if the log has been deleted since it was found."""
        try:
            return self._path(kept).read_bytes().partition(b"\n")[2]
        except FileNotFoundError:
            return None

    def save(self, kept: KeptLog, lines: bytes) -> None:
        """Adds a log, or replaces that of the same container. Raises OSError."""
        with self._lock:
            logs = self._logs()
            earlier = [each for each in logs if each.serial == kept.serial]
            same = next((each for each in earlier if is_same_container(each, kept)), None)
            number = same.number if same else 1 + max((e.number for e in earlier), default=0)
            kept = replace(kept, number=number, cluster=self._cluster, size=len(lines))
            self._write(kept, lines)
            if same:
                logs.remove(same)
            logs.append(kept)
            self._drop_surplus(logs)

    def _logs(self) -> list[KeptLog]:
        if self._loaded is None:
            self._loaded = sorted(self._read_folder(), key=lambda each: each.ended_at)
            self._drop_surplus(self._loaded)  # The limit may have been lowered.
        return self._loaded

    def _read_folder(self) -> Iterator[KeptLog]:
        """Deletes the files that a power failure has cut short, and those of an earlier cluster."""
        for path in self._folder.glob("*.log*"):
            with suppress(OSError):
                with path.open("rb") as file, suppress(msgspec.DecodeError, UnicodeError):
                    header = file.readline(_MAX_HEADER_BYTES)
                    kept = msgspec.json.decode(header, type=KeptLog)
                    is_whole = path.stat().st_size == len(header) + kept.size
                    if is_whole and kept.cluster == self._cluster and path == self._path(kept):
                        yield kept
                        continue
                path.unlink()

    def _write(self, kept: KeptLog, lines: bytes) -> None:
        """It does not wait for the disk, because a stop waits for this."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        temporary = self._path(kept).with_suffix(".log-new")
        try:
            temporary.touch(0o600)
            temporary.write_bytes(msgspec.json.encode(kept) + b"\n" + lines)
            temporary.replace(self._path(kept))
        finally:
            temporary.unlink(missing_ok=True)

    def _drop_surplus(self, logs: list[KeptLog]) -> None:
        surplus = find_surplus(logs, self.limit)
        if surplus:
            logs[:] = (each for each in logs if each not in surplus)
        for each in surplus:
            with suppress(OSError):
                self._path(each).unlink()

    def _path(self, kept: KeptLog) -> Path:
        return self._folder / f"{kept.serial}.{kept.number}.log"


def is_same_container(one: KeptLog, other: KeptLog) -> bool:
    """A process has the same id in each of its assignment's lives, so the start counts too."""
    return all(
        getattr(one, name) == getattr(other, name) for name in ("serial", "container", "started_at")
    )


def find_surplus(logs: Collection[KeptLog], limit: int) -> set[KeptLog]:
    """Returns the logs to delete, given all of them, oldest first.

    Over the limit, the oldest log of the largest service of the largest app goes. So a service
    loses a log only while it has more than its share. Batch runs count as their service.
    """
    surplus, per_slot = set(), defaultdict[tuple[str, int], int](int)
    by_service = defaultdict[str, list[KeptLog]](list)  # newest first
    for each in reversed(list(logs)):
        per_slot[each.service, each.index] += 1
        if per_slot[each.service, each.index] > KEPT_PER_SLOT and not is_run_key(each.service):
            surplus.add(each)
        else:
            by_service[parent_key(each.service)].append(each)
    sizes = defaultdict[str, dict[str, int]](dict)  # by app and service
    for service, own in by_service.items():
        sizes[split_key(service)[0]][service] = sum(map(_charge, own))
    app_sizes = {app: sum(services.values()) for app, services in sizes.items()}
    # Among equals, `reversed` picks the one whose logs are older.
    while sum(app_sizes.values()) > limit:
        app = max(reversed(app_sizes), key=app_sizes.__getitem__)
        service = max(reversed(sizes[app]), key=sizes[app].__getitem__)
        surplus.add(oldest := by_service[service].pop())
        sizes[app][service] -= _charge(oldest)
        app_sizes[app] -= _charge(oldest)
    return surplus


def _charge(kept: KeptLog) -> int:
    return max(kept.size, _MIN_CHARGE)
