"""Rules say where an instance may go. A new constraint is a new class in RULES."""

from serviced_sched.placement.rules.capacity import CpuRule, InstanceCeilingRule, MemoryRule
from serviced_sched.placement.rules.eligibility import (
    PinRule,
    PoolRule,
    ReachableRule,
    RuntimeOfferedRule,
    RuntimeUpRule,
)
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.rules.ports import PortRule

# A host that several rules refuse is summed up under the first.
RULES: tuple[type[Rule], ...] = (
    PinRule,
    PoolRule,
    RuntimeOfferedRule,
    ReachableRule,
    RuntimeUpRule,
    PortRule,
    MemoryRule,
    CpuRule,
    InstanceCeilingRule,
)
