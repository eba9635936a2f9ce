"""Rolling a cluster back to a backup gives nobody the access that they have lost since."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.secret import SealedSecret
from serviced_sched.store import layout, soundness
from serviced_sched.store.validation import folder_of

T = TypeVar("T")


def with_present_access(
    backed_up: Mapping[str, bytes], present: Mapping[str, bytes], taken: str
) -> dict[str, bytes]:
    """The records to store, given those of a backup and those that its cluster holds now."""
    records = dict(backed_up)
    for key in backed_up.keys() | present.keys():
        old, now = backed_up.get(key), present.get(key)
        if old == now:
            continue
        match folder_of(key):
            case layout.TOKENS:
                chosen = _token(key, old, now, taken)
            case layout.GRANTS:
                chosen = old if now is not None and _decoded(key, now, Grant) is None else now
            case layout.SECRETS:
                chosen = _secret(key, old, now)
            case _:
                continue
        if chosen is None:
            records.pop(key, None)
        else:
            records[key] = chosen
    return records


def _token(key: str, old: bytes | None, now: bytes | None, taken: str) -> bytes | None:
    """The store may itself come from an older backup, with tokens that this one has revoked."""
    if key == layout.ADMIN_TOKEN:
        return now if _decoded(key, now, Token) else old
    token = _decoded(key, now, Token)
    with suppress(ValueError):  # the backup's time is unreadable
        if token and token.created >= datetime.fromisoformat(taken).timestamp():
            return now
    return None


def _secret(key: str, old: bytes | None, now: bytes | None) -> bytes | None:
    """The later value wins. A removed secret returns, because restored services may need it."""
    earlier, present = _decoded(key, old, SealedSecret), _decoded(key, now, SealedSecret)
    return now if present and (not earlier or present.updated >= earlier.updated) else old


def _decoded(key: str, data: bytes | None, kind: type[T]) -> T | None:
    with suppress(layout.CorruptRecord):
        return None if data is None else soundness.decode(key, data, kind)
    return None
