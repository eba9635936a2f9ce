"""The cluster's address range, and how it is divided into single addresses and subnets.

The range is used one page at a time, from the bottom. The lowest eighth of each page is for single
addresses: services' stable addresses and hosts' tunnel addresses. The rest is for subnets.
"""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Network
from socket import inet_aton, inet_ntoa
from typing import Literal
from zlib import crc32

from serviced_sched.model.network import PAGE_PREFIX, SUBNET_PREFIX

Part = Literal["singles", "subnets"]

SUBNET_SIZE: int = 2 ** (32 - SUBNET_PREFIX)
WIDEST_PREFIX, NARROWEST_PREFIX = 8, 24

_SINGLES_SHARE = 8
_SPECIAL = {
    IPv4Network("0.0.0.0/8"): "reserved",
    IPv4Network("127.0.0.0/8"): "loopback",
    IPv4Network("169.254.0.0/16"): "link-local",
    IPv4Network("224.0.0.0/4"): "multicast",
    IPv4Network("240.0.0.0/4"): "reserved",
}


@lru_cache(maxsize=16)
def parse_range(text: str) -> IPv4Network:
    """Parses the cluster's address range. Raises ValueError with a message for the operator."""
    try:
        network = IPv4Network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 range; write one like 10.192.0.0/11") from None
    if not WIDEST_PREFIX <= network.prefixlen <= NARROWEST_PREFIX:
        raise ValueError(
            f"{text!r} has the wrong size; use a prefix from /{WIDEST_PREFIX} "
            f"to /{NARROWEST_PREFIX}"
        )
    if str(network) != text:
        raise ValueError(f"{text!r} is not a range's first address and prefix; write {network}")
    for special, kind in _SPECIAL.items():
        if network.overlaps(special):
            raise ValueError(f"{text} overlaps the {kind} addresses {special}; choose another")
    return network


def number_of(address: str) -> int:
    """Returns an address as an integer. For a subnet, it returns the first address."""
    return int.from_bytes(inet_aton(address.partition("/")[0]))


def address_of(number: int) -> str:
    return inet_ntoa(number.to_bytes(4))


class AddressPool:
    """Allocates either the single addresses or the subnets of one range.

    Addresses from an earlier range stay in use and may lie anywhere, so `mark_taken` accepts any
    address or subnet. The pool ignores those that it would never allocate.
    """

    def __init__(self, network_range: str, part: Part) -> None:
        network = parse_range(network_range)
        self._first = int(network.network_address)
        self._page_size = min(network.num_addresses, 2 ** (32 - PAGE_PREFIX))
        self._page_count = network.num_addresses // self._page_size
        singles = self._page_size // _SINGLES_SHARE
        if part == "singles":
            self._offset, self._step, self._suffix = 0, 1, ""
            # Some programs take an address that ends in 0 or 255 for a network or a broadcast.
            self._empty_page = bytes(n % 256 in (0, 255) for n in range(singles))
        else:
            self._offset, self._step, self._suffix = singles, SUBNET_SIZE, f"/{SUBNET_PREFIX}"
            self._empty_page = bytes((self._page_size - singles) // SUBNET_SIZE)
        self.size = self.free = self._empty_page.count(0) * self._page_count
        self._pages: dict[int, bytearray] = {}  # each byte is 1 if its address is taken
        self._first_open_page = 0  # every page below this one is full

    def __contains__(self, address: str) -> bool:
        return self._locate(number_of(address)) is not None

    def take(self, owner: str) -> str | None:
        """Allocates an address or a subnet, or returns None if none is free.

        The search starts at a hash of the owner's name, so an owner usually gets the same one
        again.
        """
        if not self.free:
            return None
        while True:
            page = self._page(self._first_open_page)
            position = page.find(0, crc32(owner.encode()) % len(page))
            if position >= 0 or (position := page.find(0)) >= 0:
                break
            self._first_open_page += 1
        page[position] = 1
        self.free -= 1
        start = self._first + self._first_open_page * self._page_size + self._offset
        return address_of(start + position * self._step) + self._suffix

    def mark_taken(self, addresses: Iterable[str]) -> None:
        """Marks single addresses and subnets as in use. Every pool accepts both kinds."""
        for address in addresses:
            number = number_of(address)
            size = SUBNET_SIZE if self._step == 1 and "/" in address else 1
            for each in range(number, number + size):
                if not (found := self._locate(each)):
                    break
                page = self._page(found[0])
                self.free -= not page[found[1]]
                page[found[1]] = 1

    def release(self, address: str) -> None:
        if found := self._locate(number_of(address)):
            page, position = self._page(found[0]), found[1]
            if page[position] and not self._empty_page[position]:
                page[position] = 0
                self.free += 1
                self._first_open_page = min(self._first_open_page, found[0])

    def _locate(self, number: int) -> tuple[int, int] | None:
        """Returns an address's page and its position in that page, or None if it is outside."""
        page, within = divmod(number - self._first, self._page_size)
        position = (within - self._offset) // self._step
        is_inside = 0 <= page < self._page_count and 0 <= position < len(self._empty_page)
        return (page, position) if is_inside else None

    def _page(self, number: int) -> bytearray:
        if number not in self._pages:
            self._pages[number] = bytearray(self._empty_page)
        return self._pages[number]


@lru_cache(maxsize=16)
def capacity(network_range: str, part: Part) -> int:
    """Returns how many single addresses, or how many subnets, the range holds."""
    return AddressPool(network_range, part).size
