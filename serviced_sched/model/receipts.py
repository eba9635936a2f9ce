"""Receipts let a joined worker prove what it was given, after the store has lost that.

The gateway adds them to the document that it serves, and they come back in the worker's offer.
Their key is in the host's identity, and the host never sees it.
"""

import hmac
from collections.abc import Iterator

from msgspec import json

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.network import Subnet
from serviced_sched.model.storage import VolumeRecord

Part = Assignment | Subnet | VolumeRecord

_RECEIPT_BYTES = 16


def receipts_for(document: HostAssignments, key: str) -> tuple[str, ...]:
    return tuple(_receipt(part, key) for part in _parts(document))


def proven_parts(offer: HostAssignments, key: str) -> set[Part]:
    """Returns the parts of the offer that its host was once given, exactly as they are."""
    receipts = set(offer.receipts if key else ())
    return {part for part in _parts(offer) if _receipt(part, key) in receipts}


def _parts(document: HostAssignments) -> Iterator[Part]:
    yield from document.assignments
    yield from document.subnets or ()
    yield from document.volumes


def _receipt(part: Part, key: str) -> str:
    return hmac.digest(key.encode(), json.encode(part), "sha256")[:_RECEIPT_BYTES].hex()
