"""Named resources, such as licences or bandwidth: whole amounts that a host has for its instances.

Unlike a device, a unit has no identity, and nothing is passed to the container.
"""

from collections.abc import Mapping

from serviced_sched.model.names import check_name

MAX_AMOUNT = 10**12
MAX_NAMES = 32  # of one host or one service

# A named resource with one of these names would look like the real thing, but reserve none of it.
_BUILT_IN = frozenset({"cpu", "cpus", "cores", "memory", "instances"})


def check_resource_name(name: str) -> str:
    """Returns the name. Raises ValueError if it is invalid."""
    if name.lower() in _BUILT_IN:
        raise ValueError(f"{name} is not a named resource, as it has a setting of its own")
    return check_name(name)


def as_pairs(amounts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns each amount as a flag or a query gives it, like "licences=4"."""
    return tuple(f"{name}={amount}" for name, amount in amounts.items())
