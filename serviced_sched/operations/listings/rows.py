"""Builds the rows that several answers share."""

from collections import Counter
from typing import TypeVar

from serviced_sched.model import api
from serviced_sched.model.brake import brakes
from serviced_sched.model.events import Event
from serviced_sched.model.job import Move
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.instances import RESTORED_REASON

State = TypeVar("State", bound=str)


def slot_row(key: str, index: int) -> api.Slot:
    app, service = split_key(key)
    return {"app": app, "service": service, "index": index}


def slot_with_reason(key: str, index: int, reason: str) -> api.SlotWithReason:
    return {**slot_row(key, index), "reason": reason}


def move_row(move: Move) -> api.MoveRow:
    return {**slot_row(move.service, move.index), "from": move.source, "to": move.target or None}


def event_row(event: Event) -> api.EventRow:
    app, service = split_key(event.service)
    return {
        "time": event.time,
        "kind": event.kind,
        "app": app or None,
        "service": service or None,
        "index": event.index,
        "host": event.host or None,
        "message": event.message,
        "by": event.by or None,
    }


def brake_report(snapshot: Snapshot) -> list[api.BrakeRow]:
    """Returns a row for each reason why the brake is on, and none while it is off."""
    rows: list[api.BrakeRow] = []
    if snapshot.restored:
        rows.append({"cause": "restored", "pool": None, "hosts": [], "reason": RESTORED_REASON})
    for pool, brake in brakes(snapshot).items():
        rows.append(
            {"cause": "vanished", "pool": pool, "hosts": brake.hosts, "reason": brake.reason}
        )
    return rows


def sort_counts(counts: Counter[State]) -> dict[State, int]:
    """Orders the states by name. They are counted in an order that differs from run to run."""
    return dict(sorted(counts.items()))
