"""The keys that say how a service's copies are replaced."""

import re
from typing import Annotated

from pydantic import Field, WithJsonSchema

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    Duration,
    Fraction,
    one_of,
    parse_whole,
    scalar,
    whole,
)
from serviced_sched.model.service import MAX_INSTANCES
from serviced_sched.model.update import FILE_UPDATE, FailureAction, Order, UpdatePolicy

_SHARE = r"^\s*0*(100|[0-9]{1,2})\s*%\s*$"


def _minimum(text: str) -> int | str:
    if share := re.match(_SHARE, text):
        return f"{share[1]}%"
    try:
        return parse_whole(text, 0, MAX_INSTANCES)
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is neither a count, like 2, nor a whole percentage up to 100, like 50%"
        ) from None


MinAvailable = Annotated[
    int | str,
    scalar(_minimum),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "integer", "minimum": 0, "maximum": MAX_INSTANCES},
                {"type": "string", "pattern": _SHARE},
            ]
        }
    ),
]


class UpdateEntry(Entry):
    """How copies are replaced, by an update or by a move."""

    parallelism: Annotated[int, whole(0, MAX_INSTANCES)] = Field(
        FILE_UPDATE.parallelism, description="How many are replaced at once; 0 is all."
    )
    order: Annotated[Order, one_of(Order)] = Field(
        FILE_UPDATE.order, description="Whether the new copy starts before the old one stops."
    )
    monitor: Duration = Field(
        FILE_UPDATE.monitor, description="How long a new copy must stay ready to count."
    )
    delay: Duration = Field(FILE_UPDATE.delay, description="A further wait before the next.")
    deadline: Duration = Field(
        FILE_UPDATE.deadline, description="How long it may go without progress; 0 is for ever."
    )
    failure_action: Annotated[FailureAction, one_of(FailureAction)] = Field(
        FILE_UPDATE.failure_action, description="What a failed update does."
    )
    max_failure_ratio: Fraction = Field(
        FILE_UPDATE.max_failure_ratio, description="The share that may fail with no action."
    )

    def policy(self) -> UpdatePolicy:
        return UpdatePolicy(**dict(self))
