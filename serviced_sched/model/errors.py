"""The ways in which a request fails. Each has one exit status and one HTTP status."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import TypeVar

from serviced_sched.model.value import Value

Raw = TypeVar("Raw")
Parsed = TypeVar("Parsed")


class Problem(Value, frozen=True):
    """One mistake in a user's input. The message also says how to fix it."""

    message: str
    where: str = ""  # "shop.yaml:12: services[0].memory", or as much of that as is known
    service: str = ""  # lets a caller who knows the files fill in `where`
    pool: str = ""  # the same, for a problem with a pool
    datastore: str = ""  # the same, for a problem with a datastore

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.where else self.message


class SchedulerError(Exception):
    """The base of every error that is meant for the user."""


class BadInput(SchedulerError):
    """The request is wrong in itself, and nothing of it was stored."""

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = tuple(Problem(p) if isinstance(p, str) else p for p in problems)
        super().__init__("\n".join(map(str, self.problems)))


class NotFound(BadInput):
    """The request names something that the cluster does not have."""


class Stale(SchedulerError):
    """What the request was based on has changed since."""


class Blocked(SchedulerError):
    """The request makes sense, but cannot be carried out as things are. Nothing was stored."""


class NameHeld(Blocked):
    """An agent's session holds a name. If that agent has just died, the session will soon end."""


class Unreachable(SchedulerError):
    """An agent or the store did not answer."""


class NotStarted(Unreachable):
    """No agent began to carry out the request, so it is safe to send it to another."""


class Denied(SchedulerError):
    """The token is missing or wrong."""


class Forbidden(Denied):
    """The token is valid, but does not allow this."""


NOT_STARTED_HEADER = "Serviced-Sched-Not-Started"  # marks the 503 of a `NotStarted`

# Subclasses come before their bases.
HTTP_STATUS: dict[type[SchedulerError], int] = {
    NotFound: 404,
    BadInput: 400,
    Forbidden: 403,
    Denied: 401,
    Stale: 409,
    NameHeld: 423,
    Blocked: 412,
    Unreachable: 503,
}


def error_of_status(status: int) -> type[SchedulerError]:
    return next((kind for kind, each in HTTP_STATUS.items() if each == status), Unreachable)


def parsed_field(where: str, parse: Callable[[Raw], Parsed], value: Raw) -> Parsed:
    """Returns `parse(value)`, and turns a ValueError into BadInput for the field `where`."""
    try:
        return parse(value)
    except ValueError as error:
        raise BadInput(Problem(str(error), where)) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a hint to append to a message, starting with "; ".

    It is empty if nothing is close.
    """
    close = get_close_matches(word, list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""
