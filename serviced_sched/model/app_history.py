"""What an app's latest applies changed, so that `rollback --app` can undo them."""

from collections.abc import Iterator

from serviced_sched.model.service import Count, Service
from serviced_sched.model.value import Value

KEPT_APPLIES = 10


class AppliedChange(Value, frozen=True):
    """What one apply did to one service."""

    name: str
    # None if the apply added it. It has no task, which is kept as a revision. A service's own
    # history would not do, since that ends with the service and does not follow its count.
    before: Service | None = None
    instances: Count | None = None  # its count afterwards; None if the apply removed it
    is_rescale: bool = False  # only its count changed
    renamed_from: str = ""  # the service whose data an added one took


class Apply(Value, frozen=True):
    """One apply that changed the app, or one rollback of it."""

    number: int
    time: float
    by: str = ""
    changes: tuple[AppliedChange, ...] = ()
    restores: int | None = None  # A rollback returned to the state after the apply of this number.
    is_too_large: bool = False  # Its changes did not fit the record, so it cannot be undone.


class AppHistory(Value, frozen=True):
    app: str
    applies: tuple[Apply, ...] = ()  # oldest first, with no gap in their numbers

    def earlier_versions(self) -> Iterator[Service]:
        """Yields the definitions that a rollback may return to, without their tasks."""
        return (c.before for each in self.applies for c in each.changes if c.before)
