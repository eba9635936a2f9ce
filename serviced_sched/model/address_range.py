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
    """Raises ValueError, with a message for the operator."""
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
    """For a subnet, the number of its first address."""
    return int.from_bytes(inet_aton(address.partition("/")[0]))


def address_of(number: int) -> str:
    return inet_ntoa(number.to_bytes(4))


class AddressPool:
    """The single addresses or the subnets of one range, and which of them are taken.

    What an earlier range gave out stays in use and may lie anywhere, so the pool can be told of any
    address or subnet. It ignores those that it would never give out.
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
            self._blank = bytes(n % 256 in (0, 255) for n in range(singles))
        else:
            self._offset, self._step, self._suffix = singles, SUBNET_SIZE, f"/{SUBNET_PREFIX}"
            self._blank = bytes((self._page_size - singles) // SUBNET_SIZE)
        self.size = self.free = self._blank.count(0) * self._page_count
        self._pages: dict[int, bytearray] = {}  # 1 for each place that is taken
        self._lowest_open = 0  # no lower page has room

    def __contains__(self, address: str) -> bool:
        return self._locate(number_of(address)) is not None

    def take(self, owner: str) -> str | None:
        """The search starts at a place hashed from the owner, which mostly gets the same again."""
        if not self.free:
            return None
        while True:
            page = self._page(self._lowest_open)
            place = page.find(0, crc32(owner.encode()) % len(page))
            if place >= 0 or (place := page.find(0)) >= 0:
                break
            self._lowest_open += 1
        page[place] = 1
        self.free -= 1
        start = self._first + self._lowest_open * self._page_size + self._offset
        return address_of(start + place * self._step) + self._suffix

    def mark_taken(self, addresses: Iterable[str]) -> None:
        """Each is a single address or a subnet, whichever part this pool gives out."""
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
            page, place = self._page(found[0]), found[1]
            if page[place] and not self._blank[place]:
                page[place] = 0
                self.free += 1
                self._lowest_open = min(self._lowest_open, found[0])

    def _locate(self, number: int) -> tuple[int, int] | None:
        page, within = divmod(number - self._first, self._page_size)
        place = (within - self._offset) // self._step
        is_inside = 0 <= page < self._page_count and 0 <= place < len(self._blank)
        return (page, place) if is_inside else None

    def _page(self, number: int) -> bytearray:
        if number not in self._pages:
            self._pages[number] = bytearray(self._blank)
        return self._pages[number]


@lru_cache(maxsize=16)
def capacity(network_range: str, part: Part) -> int:
    return AddressPool(network_range, part).size
