"""Keeps a bounded history of events, in one ring of pages for commands and one for the leader.

Each ring has one writer at a time. An event is written in the same commit as the change that it
describes.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from serviced_sched.model.events import Event, EventPage
from serviced_sched.store import records

Source = Literal["operator", "leader"]
SOURCES: tuple[Source, ...] = ("operator", "leader")

PAGES = 100
EVENTS_PER_PAGE = 50
MAX_EVENTS_PER_COMMIT = 200
_MAX_MESSAGE_LENGTH = 1000  # characters; this keeps a page within one request


def pages_of(pages: Mapping[str, EventPage], source: Source) -> list[EventPage]:
    """Takes all pages by name, and returns those of one source, oldest first."""
    prefix = f"{source}-"
    found = [page for name, page in pages.items() if name.startswith(prefix)]
    return sorted(found, key=attrgetter("first"))


def last_page(pages: Mapping[str, EventPage], source: Source) -> EventPage:
    return next(reversed(pages_of(pages, source)), EventPage(0))


def append(last: EventPage, source: Source, events: Sequence[Event]) -> dict[str, EventPage]:
    """Returns the pages to write, by key, oldest first."""
    if len(events) > MAX_EVENTS_PER_COMMIT:
        shown = events[: MAX_EVENTS_PER_COMMIT - 1]
        events = [*shown, Event(events[-1].time, "more", f"and {len(events) - len(shown)} more")]
    written = {}
    for event in events:
        if len(event.message) > _MAX_MESSAGE_LENGTH:
            event = replace(event, message=f"{event.message[:_MAX_MESSAGE_LENGTH]}...")
        if len(last.events) >= EVENTS_PER_PAGE:
            last = EventPage(last.end)
        last = EventPage(last.first, (*last.events, event))
        written[records.EVENTS.key(f"{source}-{last.first // EVENTS_PER_PAGE % PAGES}")] = last
    return written
