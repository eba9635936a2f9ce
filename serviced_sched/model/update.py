"""How a service's copies are replaced, by an update or by a move."""

from typing import Literal

from serviced_sched.model.value import Value

# `auto` updates by stopping first and moves by starting first, each where the service allows it.
Order = Literal["auto", "start-first", "stop-first"]
FailureAction = Literal["pause", "rollback", "continue"]


class UpdatePolicy(Value, frozen=True):
    parallelism: int = 1  # slots replaced at once; 0 is all
    order: Order = "auto"
    monitor: float = 0.0  # how long a new copy must stay ready to count
    delay: float = 0.0  # a further wait before the next slot is updated
    deadline: float = 600.0  # for each bit of progress; 0 is none
    failure_action: FailureAction = "pause"
    max_failure_ratio: float = 0.0  # the share of the slots that may fail with no action taken


DEFAULT_UPDATE = UpdatePolicy()
# What a file gets when it says nothing. A stored record that says nothing keeps DEFAULT_UPDATE.
FILE_UPDATE = UpdatePolicy(monitor=5.0)
