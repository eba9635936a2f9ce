"""Reads a member's last transaction id from its files, since it serves none without a quorum."""

import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

_FILE_HEADER_BYTES = 16
# An entry starts with a checksum, its length, two ids of the client, and the transaction's id.
_ENTRY = struct.Struct(">8xi12xq")
_ENTRY_OVERHEAD = 13  # the checksum, the length, and one byte at the end


def last_transaction(files: Sequence[Path]) -> int:
    """Returns the highest transaction id in a member's logs and snapshots."""
    snapshots = (int(path.suffix[1:], 16) for path in files if path.stem == "snapshot")
    logged = (each for path in files if path.stem == "log" for each in _transactions_in(path))
    return max(chain(snapshots, logged), default=0)


def _transactions_in(path: Path) -> Iterator[int]:
    with path.open("rb") as log:
        log.seek(_FILE_HEADER_BYTES)
        while len(start := log.read(_ENTRY.size)) == _ENTRY.size:
            length, transaction = _ENTRY.unpack(start)
            if length <= 0:  # The rest is room that was set aside.
                return
            yield transaction
            log.seek(length + _ENTRY_OVERHEAD - _ENTRY.size, 1)
