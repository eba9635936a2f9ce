"""Named resources, such as licences or bandwidth: whole amounts that a host has for its instances.

Unlike a device, a unit has no identity, and nothing is passed to the container.
"""

import re
from collections.abc import Iterable, Mapping
from reprlib import repr as shortened

from serviced_sched.model.names import check_name

MAX_AMOUNT = 10**12
MAX_NAMES = 32  # of one host or one service

# A named resource with one of these names would look like the real thing, but reserve none of it.
_BUILT_IN = frozenset({"cpu", "cpus", "cores", "memory", "instances"})
_AMOUNT = re.compile(r"\+?([0-9]{1,20})(?:\.0*)?")


def check_resource_name(name: str) -> str:
    """Returns the name. Raises ValueError if it is invalid."""
    if name.lower() in _BUILT_IN:
        raise ValueError(f"{name} is not a named resource, as it has a setting of its own")
    return check_name(name)


def parse_amount(text: str) -> int:
    found = _AMOUNT.fullmatch(text.strip())
    if not found or (amount := int(found[1])) > MAX_AMOUNT:
        raise ValueError(
            f"{shortened(text)} is not an amount; give a whole number from 0 to {MAX_AMOUNT:,} "
            "with no unit, and count in a smaller unit if you need fractions"
        )
    return amount


def check_count(amounts: dict[str, int]) -> dict[str, int]:
    """Returns the amounts in order of name. Raises ValueError if there are too many."""
    if len(amounts) > MAX_NAMES:
        raise ValueError(f"{len(amounts)} named resources are too many; give at most {MAX_NAMES}")
    return dict(sorted(amounts.items()))


def without_zeros(amounts: dict[str, int]) -> dict[str, int]:
    return {name: amount for name, amount in amounts.items() if amount}


def parse_resources(texts: Iterable[str]) -> dict[str, int]:
    """Parses the values of a `--resource` flag, like "licences=4". Raises ValueError."""
    amounts: dict[str, int] = {}
    for text in texts:
        name, equals, written = map(str.strip, text.partition("="))
        if not name or not equals:
            raise ValueError(f"{shortened(text)} is not a resource; write it like licences=4")
        amount = parse_amount(written)
        if amounts.setdefault(check_resource_name(name), amount) != amount:
            raise ValueError(f"{name} is given two amounts; keep one")
    return check_count(amounts)


def as_pairs(amounts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns each amount as a flag or a query gives it, like "licences=4"."""
    return tuple(f"{name}={amount}" for name, amount in amounts.items())
