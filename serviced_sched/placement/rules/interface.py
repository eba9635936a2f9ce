"""What a rule answers, and what it is told."""

from abc import ABC, abstractmethod
from typing import ClassVar

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable, Vector

UNLIMITED = 2**40


class Rule(ABC):
    # True if it defines which hosts a service is meant for at all, rather than which can take it
    # now. A per-host service wants an instance on each host within all such rules.
    is_scope: ClassVar[bool] = False

    def __init__(self, table: HostTable) -> None:
        self.table = table

    @abstractmethod
    def room(self, service: Service) -> Vector | None:
        """How many more instances each host can take; None if the rule does not apply."""

    @abstractmethod
    def refusal(self, service: Service, row: int) -> str:
        """Why a host with no room has none, as a sentence that starts with its name."""

    def nearest(self, rows: Vector) -> int:
        """Of the hosts that it refuses, the one that came closest."""
        return int(rows[0])


class ClaimingRule(Rule):
    """A rule that hands out things of its own, and so follows every placement and removal."""

    @abstractmethod
    def claim(self, service: Service, row: int) -> tuple[str, ...]:
        """What a new instance takes on this host. It is stored in the copy."""

    @abstractmethod
    def placed(self, copy: Copy, row: int) -> None: ...

    @abstractmethod
    def removed(self, copy: Copy, row: int) -> None: ...
