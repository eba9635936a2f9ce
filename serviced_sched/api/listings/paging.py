"""Pages of a listing. A cursor names the last row's place in the order, which may since be gone."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import msgspec

from serviced_sched.model.errors import BadInput, Problem

T = TypeVar("T")


class Page(list[dict[str, Any]]):
    def __init__(self, rows: Iterable[dict[str, Any]], cursor: str | None) -> None:
        super().__init__(rows)
        self.cursor = cursor  # for the next page; None on the last


class Paging(NamedTuple):
    limit: int | None = None
    after: str | None = None

    def start(self, kind: Any) -> Any:
        """The place, of this type, that the page comes after; None for the first page."""
        if self.after is None:
            return None
        try:
            return msgspec.json.decode(urlsafe_b64decode(self.after + "=="), type=kind)
        except (ValueError, msgspec.DecodeError):
            problem = "is not a cursor of this listing; take it from the last page's Link header"
            raise BadInput(Problem(problem, "after")) from None

    def take(self, found: Iterable[tuple[Any, T]]) -> tuple[list[T], str | None]:
        """Of places with their items, it asks for just one more than a page holds."""
        if self.limit is None:
            return [item for _, item in found], None
        taken = list(islice(found, self.limit + 1))
        items = [item for _, item in taken[: self.limit]]
        if len(taken) <= self.limit:
            return items, None
        return items, urlsafe_b64encode(msgspec.json.encode(taken[-2][0])).decode().rstrip("=")


WHOLE_LIST = Paging()
