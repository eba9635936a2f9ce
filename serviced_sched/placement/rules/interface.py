"""What a rule answers, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.table import UNLIMITED as UNLIMITED
from serviced_sched.placement.table import Mask, Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


# The steps of the funnel that an explanation shows, in order.
Stage = Literal["pool", "allowed", "room", "matching"]


class Preference(NamedTuple):
    """The strategy is offered the hosts with the lowest cost first."""

    what: str
    cost: Vector


class Rule(ABC):
    name: ClassVar[str]
    stage: ClassVar[Stage]
    defines_scope: ClassVar[bool] = False

    def __init__(self, ledger: "Ledger") -> None:
        self.ledger, self.table = ledger, ledger.table

    @classmethod
    def is_needed(cls, ledger: "Ledger") -> bool:
        """A ledger leaves out a rule that can never apply in it, which then costs nothing."""
        return True

    @abstractmethod
    def room(self, service: Service) -> Vector | None:
        """How many more instances each host can take; None if the rule does not apply."""

    @abstractmethod
    def refusal(self, service: Service, row: int) -> str:
        """Why a host with no room has none, as a sentence that starts with its name."""

    def total(self, service: Service) -> int:
        """How many more instances all hosts together can take, whatever each one's room."""
        return UNLIMITED

    def fix(self, service: Service, row: int) -> str | None:
        """What would overcome that refusal, as words to follow "fits on HOST"."""
        return None

    def distance(self, service: Service) -> NDArray[np.float64]:
        """How far each host that it refuses is from having room; 1 is far."""
        return np.ones(len(self.table))

    def is_scope(self, service: Service) -> bool:
        """Whether it says which hosts the service is meant for, rather than which can take it now.

        A per-host service wants an instance on each host within all such rules.
        """
        return self.defines_scope

    def is_steady(self, service: Service) -> bool:
        """Whether an instance takes one from its own host's room, and changes nothing else.

        A rule that caps a group of hosts is not, and is asked again after each instance.
        """
        return True

    def preferences(self, service: Service) -> list[Preference]:
        return []

    def has_steady_preferences(self, service: Service) -> bool:
        return self.is_steady(service)

    def defined(self, service: Service, sign: int) -> None:  # noqa: B027
        """Told of each definition as it comes (1) and goes (-1)."""

    def condition_changed(self) -> None:  # noqa: B027
        """Told when a host has come or gone out of reach, or its faults have changed."""


class ClaimingRule(Rule):
    """A rule that hands out things of its own."""

    @abstractmethod
    def applies(self, service: Service) -> bool:
        """Whether its instances may claim anything."""

    @abstractmethod
    def claim(self, service: Service, row: int) -> tuple[str, ...]:
        """What a new instance takes on this host. It is stored in the copy."""

    @abstractmethod
    def counted(self, assignment: Assignment, row: int, sign: int) -> None:
        """Told of each copy with claims as it is placed (1) and removed (-1)."""


class Restriction(Rule):
    """What one decision asks beyond the rules, such as the host that holds a slot's data."""

    name = "data"
    stage: ClassVar[Stage] = "allowed"

    def __init__(self, ledger: "Ledger", allowed: Mask, why: str) -> None:
        super().__init__(ledger)
        self._room, self.why = UNLIMITED * allowed, why

    def room(self, service: Service) -> Vector:
        return self._room

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} {self.why}"


def holder_name(assignment: Assignment) -> str:
    """A trial's copies have no index yet."""
    return (
        f"{assignment.service}/{assignment.index}"
        if assignment.index >= 0
        else f"a new {assignment.service}"
    )


def listed(items: Sequence[str]) -> str:
    return format_list(items)
