"""Rules say where an instance may go. To add one, write its file and add one line below."""

from pkgutil import resolve_name

from serviced_sched.placement.rules.interface import Rule

# Each line is "file:class". A host that several rules refuse is reported under the first of them,
# and the preferences of an earlier rule outrank those of a later one.
_IN_ORDER = (
    "eligibility:PinRule",
    "eligibility:PoolRule",
    "grants:GrantRule",
    "grants:QuotaRule",
    "capacity:SizePolicyRule",
    "eligibility:RuntimeOfferedRule",
    "eligibility:BurstRule",
    "eligibility:ReachableRule",
    "eligibility:CordonRule",
    "eligibility:RuntimeUpRule",
    "network:NetworkUpRule",
    "pressure:PressureRule",
    "eligibility:RequiresRule",
    "volumes:VolumeRule",
    "ports:PortRule",
    "network:AddressRule",
    "devices:DeviceRule",
    "named_resources:NamedResourceRule",
    "storage:StorageRule",
    "moved_data:MovedDataRule",
    "capacity:MemoryRule",
    "capacity:CpuRule",
    "capacity:InstanceCeilingRule",
    "capacity:MaxPerHostRule",
    "affinity:AntiAffinityRule",
    "affinity:AffinityRule",
    "spread:SpreadRule",
)

RULES: tuple[type[Rule], ...] = tuple(resolve_name(f"{__name__}.{line}") for line in _IN_ORDER)
