"""The cluster's recent history."""

from serviced_sched.model.value import Value


class Event(Value, frozen=True):
    time: float
    kind: str
    message: str
    service: str = ""  # the service's key
    index: int | None = None
    host: str = ""
    by: str = ""  # the name of the token that caused it
    ticket: str = ""  # a hash by which a worker knows the debugging session that this admits

    def __str__(self) -> str:
        slot = self.service if self.index is None else f"{self.service}/{self.index}"
        return f"{' '.join(filter(None, (self.kind, slot, self.host)))}: {self.message}"


class EventPage(Value, frozen=True):
    """Consecutive events that are stored as one record."""

    first: int  # the sequence number of its first event
    events: tuple[Event, ...] = ()

    @property
    def end(self) -> int:
        """The sequence number of the next event after this page."""
        return self.first + len(self.events)
