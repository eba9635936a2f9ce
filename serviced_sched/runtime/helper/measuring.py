"""The built-in tool that measures a volume, and how long a final copy would take to read it."""

import os
import stat
import time
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate

from serviced_sched.runtime.helper import blocks, tree
from serviced_sched.runtime.helper.wire import write_all

_CHANGING_NANOSECONDS = 60 * 10**9
_SAMPLES, _SAMPLING_SECONDS = 16, 0.5


def measure() -> None:
    """Prints the fields of a `DataSize`."""
    size = entries = 0
    linked, changing = set(), list[tuple[bytes, int]]()
    recent = time.time_ns() - _CHANGING_NANOSECONDS
    # On any other device, a round cannot tell which files have changed, and reads them all.
    trusted_device = os.lstat(".").st_dev if tree.has_reliable_ctimes() else None
    for path, found in tree.walk():
        entries += 1
        if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
            if (found.st_dev, found.st_ino) in linked:
                continue
            linked.add((found.st_dev, found.st_ino))
        size += (used := tree.used_bytes(found))
        is_read_again = found.st_ctime_ns > recent or found.st_dev != trusted_device
        if stat.S_ISREG(found.st_mode) and used and is_read_again:
            changing.append((path, used))
    changing_bytes = sum(used for _, used in changing)
    read_time = round(changing_bytes * _seconds_per_byte(changing) * 1000)
    write_all(1, b"%d %d %d %d" % (size, entries - 1, changing_bytes, read_time))


def _seconds_per_byte(files: list[tuple[bytes, int]]) -> float:
    """Times the comparison of a few stripes of these files, which are given with their sizes.

    The places are random, since one that an earlier measurement has read would be in memory.
    """
    ends, samples = list(accumulate(used for _, used in files)), []
    deadline = time.monotonic() + _SAMPLING_SECONDS
    for _ in range(_SAMPLES if files else 0):
        place = int.from_bytes(os.urandom(8)) % ends[-1]
        path, used = files[number := bisect_right(ends, place)]
        began, cpu_before = time.monotonic(), time.process_time()
        with suppress(OSError):  # The file has just been removed or replaced.
            if size := blocks.read_stripe(path, (ends[number] - 1 - place) / used):
                seconds, cpu = time.monotonic() - began, time.process_time() - cpu_before
                # Several processes share the hashing, but they all wait for one disk.
                seconds = max(seconds - cpu, 0) + cpu / blocks.worker_count()
                samples.append(seconds / min(size, used))
        if time.monotonic() > deadline:
            break
    return sum(samples) / len(samples) if samples else 0.0
