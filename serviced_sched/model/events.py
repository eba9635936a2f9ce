"""The cluster's recent history."""

from serviced_sched.model.value import Value


class Event(Value, frozen=True):
    time: float
    kind: str
    message: str
    service: str = ""  # its key
    index: int | None = None
    host: str = ""


class EventPage(Value, frozen=True):
    first: int  # the sequence number of its first event
    events: tuple[Event, ...] = ()

    @property
    def end(self) -> int:
        return self.first + len(self.events)
