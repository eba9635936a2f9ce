"""Rules say where an instance may go. A new constraint is a new class in RULES."""

from serviced_sched.placement.rules.affinity import AffinityRule, AntiAffinityRule
from serviced_sched.placement.rules.capacity import (
    CpuRule,
    InstanceCeilingRule,
    MaxPerHostRule,
    MemoryRule,
    SizePolicyRule,
)
from serviced_sched.placement.rules.devices import DeviceRule
from serviced_sched.placement.rules.eligibility import (
    BurstRule,
    CordonRule,
    PinRule,
    PoolRule,
    ReachableRule,
    RequiresRule,
    RuntimeOfferedRule,
    RuntimeUpRule,
)
from serviced_sched.placement.rules.grants import GrantRule, QuotaRule
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.rules.network import AddressRule, NetworkUpRule
from serviced_sched.placement.rules.ports import PortRule
from serviced_sched.placement.rules.spread import SpreadRule
from serviced_sched.placement.rules.storage import StorageRule
from serviced_sched.placement.rules.volumes import VolumeRule

# A host that several rules refuse is summed up under the first, and earlier preferences outrank
# later ones.
RULES: tuple[type[Rule], ...] = (
    PinRule,
    PoolRule,
    GrantRule,
    QuotaRule,
    SizePolicyRule,
    RuntimeOfferedRule,
    BurstRule,
    ReachableRule,
    CordonRule,
    RuntimeUpRule,
    NetworkUpRule,
    RequiresRule,
    VolumeRule,
    PortRule,
    AddressRule,
    DeviceRule,
    StorageRule,
    MemoryRule,
    CpuRule,
    InstanceCeilingRule,
    MaxPerHostRule,
    AntiAffinityRule,
    AffinityRule,
    SpreadRule,
)
