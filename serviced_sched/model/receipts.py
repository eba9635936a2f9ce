"""Receipts let a joined worker prove which assignments it was given, after the store has lost them.

The gateway adds them to the document that it serves, and they come back in the worker's offer.
Their key is in the host's identity, and the host never sees it.
"""

import hmac

from msgspec import json

from serviced_sched.model.assignment import HostAssignments

_RECEIPT_BYTES = 16


def receipts_for(document: HostAssignments, key: str) -> dict[int, str]:
    """Returns, by serial, a receipt that covers the assignment and its place on the network."""
    places = {
        serial: (subnet.cidr, subnet.group, subnet.joining, position)
        for subnet in document.subnets or ()
        for position, serial in enumerate(subnet.serials)
    }
    texts = {
        each.serial: json.encode((each, places.get(each.serial))) for each in document.assignments
    }
    return {
        serial: hmac.digest(key.encode(), text, "sha256")[:_RECEIPT_BYTES].hex()
        for serial, text in texts.items()
    }
