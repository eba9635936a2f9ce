"""The keys that say what follows when an instance exits."""

from typing import Annotated

from pydantic import Field

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.values import Duration, Period, Whole, one_of
from serviced_sched.model.task import ALWAYS_RESTART, RestartCondition, RestartPolicy


class RestartEntry(Entry):
    """Whether an instance that exits is started again, and when."""

    condition: Annotated[RestartCondition, one_of(RestartCondition)] = Field(
        ALWAYS_RESTART.condition, description="Which exits are followed by a restart."
    )
    delay: Duration = Field(ALWAYS_RESTART.delay, description="The least wait before one.")
    max_attempts: Whole = Field(
        ALWAYS_RESTART.max_attempts, description="The most restarts in a row; 0 is no limit."
    )
    window: Period = Field(
        ALWAYS_RESTART.window, description="A run this long begins the count afresh."
    )

    def policy(self) -> RestartPolicy:
        return RestartPolicy(**dict(self))
