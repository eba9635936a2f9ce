"""The reason why the planner cannot take a step."""

from typing import Literal, NamedTuple

ReasonKind = Literal[
    "gated",  # Something else must happen first: for example, a dependency must start.
    "deferred",  # The planner has left the slot for a later cycle, or for the solver.
    "paced",  # A limit on how much may happen at once applies. It passes with time.
    "no_room",  # No host can take the instance.
    "strategy_failed",  # The service's strategy failed, so its hosts may well have room.
    "min_available",  # Too few instances would stay ready.
    "tied",  # The instance may not leave its host, even if other hosts have room.
    "unreachable",  # A host that must act does not answer.
    "failed",  # An instance has failed or missed its deadline.
]


class Reason(NamedTuple):
    """Code decides by `kind`. Only `text` is stored or shown, so it can be reworded freely."""

    kind: ReasonKind
    text: str

    def __str__(self) -> str:
        return self.text

    def with_prefix(self, prefix: str) -> "Reason":
        return Reason(self.kind, prefix + self.text)
