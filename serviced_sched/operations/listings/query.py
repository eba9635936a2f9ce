"""Says which rows a listing shows, and splits them into pages.

A cursor holds the sort key of the last row of a page. It still works if that row has been removed.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import msgspec

from serviced_sched.model.errors import BadInput, NotFound, Problem, did_you_mean
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.service_lookup import find_app, find_service

T = TypeVar("T")


class Page(list[T]):
    def __init__(self, rows: Iterable[T], cursor: str | None) -> None:
        super().__init__(rows)
        self.cursor = cursor  # for the next page; None on the last


class Paging(NamedTuple):
    limit: int | None = None
    after: str | None = None

    def start(self, kind: Any) -> Any:
        """Returns the sort key, of type `kind`, that the page comes after.

        Returns None for the first page.
        """
        if self.after is None:
            return None
        try:
            return msgspec.json.decode(urlsafe_b64decode(self.after + "=="), type=kind)
        except (ValueError, msgspec.DecodeError):
            problem = "is not a cursor of this listing; take it from the last page's Link header"
            raise BadInput(Problem(problem, "after")) from None

    def take(self, found: Iterable[tuple[Any, T]]) -> tuple[list[T], str | None]:
        """Returns one page of items, and the cursor of the next page.

        `found` yields each item after its sort key. Only one item more than the page holds is read.
        """
        if self.limit is None:
            return [item for _, item in found], None
        taken = list(islice(found, self.limit + 1))
        items = [item for _, item in taken[: self.limit]]
        if len(taken) <= self.limit:
            return items, None
        return items, urlsafe_b64encode(msgspec.json.encode(taken[-2][0])).decode().rstrip("=")


WHOLE_LIST = Paging()


class Selection(NamedTuple):
    """The filters of a listing. A row must match one value of every filter that is set."""

    names: Collection[str] = ()  # NAME or APP.NAME, each of which must exist
    app: str | None = None
    host: str | None = None
    pool: str | None = None
    states: Collection[str] = ()
    keys: Collection[str] = ()  # APP.NAME, which need not exist
    rolled_back: bool | None = None
    within: Collection[str] = ()  # the only apps that the caller may see

    def check(self, snapshot: Snapshot, states: Sequence[str]) -> None:
        """Refuses an unknown host or state, since a typo would otherwise give an empty list."""
        if self.host is not None and self.host not in snapshot.hosts:
            raise NotFound(f"no host named {self.host!r}{did_you_mean(self.host, snapshot.hosts)}")
        self.check_states(states)

    def check_states(self, states: Sequence[str]) -> None:
        for state in self.states:
            if state not in states:
                hint = did_you_mean(state, states)
                raise BadInput(
                    Problem(f"{state!r} is not one of {', '.join(states)}{hint}", "state")
                )

    def service_keys(self, snapshot: Snapshot) -> set[str]:
        """Returns the keys of the services that match by name and app, with those of their runs.

        It ignores the other filters.
        """
        if self.names:
            keys = {find_service(snapshot, name, self.app).key for name in self.names}
        elif self.app is not None:
            keys = {service.key for service in find_app(snapshot, self.app)}
        else:
            keys = set(snapshot.services)
        if self.keys:
            keys.intersection_update(self.keys)
        if self.names or self.app is not None or self.keys:
            keys.update(
                k for k, each in snapshot.services.items() if each.run and each.parent in keys
            )
        return {key for key in keys if split_key(key)[0] in self.within} if self.within else keys

    def has_app(self, app: str) -> bool:
        return self.app in (None, app) and (not self.within or app in self.within)

    def has_state(self, state: str) -> bool:
        return not self.states or state in self.states


EVERYTHING = Selection()


class ListRequest(NamedTuple):
    selection: Selection = EVERYTHING
    paging: Paging = WHOLE_LIST
