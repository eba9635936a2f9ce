"""Bounded history: a ring of pages for operators' commands, and one for the leader.

Each has one writer at a time, and is written in the same commit as the change that it records.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from serviced_sched.model.events import Event, EventPage
from serviced_sched.store import layout

Source = Literal["operator", "leader"]
SOURCES: tuple[Source, ...] = ("operator", "leader")

PAGES = 100
EVENTS_PER_PAGE = 50
MAX_EVENTS_PER_COMMIT = 200
_MAX_MESSAGE = 1000  # characters; keeps a page within one request


def pages_of(pages: Mapping[str, EventPage], source: Source) -> list[EventPage]:
    """Oldest first."""
    prefix = _prefix(source)
    own = [page for key, page in pages.items() if key.startswith(prefix)]
    return sorted(own, key=attrgetter("first"))


def last_page(pages: Mapping[str, EventPage], source: Source) -> EventPage:
    return next(reversed(pages_of(pages, source)), EventPage(0))


def append(last: EventPage, source: Source, events: Sequence[Event]) -> dict[str, EventPage]:
    """The pages to write, by key, oldest first."""
    if len(events) > MAX_EVENTS_PER_COMMIT:
        shown = events[: MAX_EVENTS_PER_COMMIT - 1]
        events = [*shown, Event(events[-1].time, "more", f"and {len(events) - len(shown)} more")]
    written = {}
    for event in events:
        if len(event.message) > _MAX_MESSAGE:
            event = replace(event, message=f"{event.message[:_MAX_MESSAGE]}...")
        if len(last.events) >= EVENTS_PER_PAGE:
            last = EventPage(last.end)
        last = EventPage(last.first, (*last.events, event))
        written[f"{_prefix(source)}{last.first // EVENTS_PER_PAGE % PAGES}"] = last
    return written


def _prefix(source: Source) -> str:
    return layout.key(layout.EVENTS, f"{source}-")
