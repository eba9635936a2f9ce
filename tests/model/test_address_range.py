"""How the network range is checked, divided and given out."""

from ipaddress import ip_address, ip_network

import pytest

from serviced_sched.model.address_range import AddressPool, capacity, parse_range
from serviced_sched.model.network import DEFAULT_RANGE


@pytest.mark.parametrize("text", ["10.0.0.0/8", "100.64.0.0/10", "192.168.7.0/24", "44.1.0.0/16"])
def test_a_range_may_be_private_or_not(text):
    assert str(parse_range(text)) == text


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "not an IPv4 range"),
        ("fd00::/16", "not an IPv4 range"),
        ("10.0.0.0", "wrong size"),
        ("10.0.0.0/7", "wrong size"),
        ("10.0.0.0/25", "wrong size"),
        ("10.1.2.3/16", "write 10.1.0.0/16"),
        ("10.1.0.0/255.255.0.0", "write 10.1.0.0/16"),
        ("127.1.0.0/16", "loopback"),
        ("169.0.0.0/8", "link-local"),
        ("239.1.0.0/16", "multicast"),
        ("0.0.0.0/8", "reserved"),
        ("255.255.255.0/24", "reserved"),
    ],
)
def test_a_range_that_cannot_work_is_refused(text, why):
    with pytest.raises(ValueError, match=why):
        parse_range(text)


@pytest.mark.parametrize(
    ("text", "singles", "subnets"),
    [("10.9.0.0/24", 31, 28), ("10.9.0.0/16", 8128, 7168), (DEFAULT_RANGE, 260_096, 229_376)],
)
def test_an_eighth_is_for_single_addresses(text, singles, subnets):
    assert (capacity(text, "singles"), capacity(text, "subnets")) == (singles, subnets)


def take_all(pool):
    return list(iter(lambda: pool.take(f"owner {pool.free}"), None))


def test_each_address_is_allocated_once_and_the_two_parts_never_overlap():
    network = ip_network("10.9.0.0/20")
    singles, subnets = (
        take_all(AddressPool(str(network), part)) for part in ("singles", "subnets")
    )
    covered = [*map(ip_address, singles), *(a for cidr in subnets for a in ip_network(cidr))]
    assert len(covered) == len(set(covered)) == network.num_addresses - 4
    assert all(address in network for address in covered)
    assert not any(single.endswith((".0", ".255")) for single in singles)


def test_a_page_is_used_up_before_the_next_and_is_used_again_once_it_has_room():
    pool = AddressPool("10.8.0.0/15", "subnets")
    first = [pool.take(str(number)) for number in range(7168)]
    assert {cidr[:5] for cidr in first} == {"10.8."}
    assert pool.take("x").startswith("10.9.")
    pool.release(first[7])
    assert pool.take("y") == first[7]


def test_an_owner_gets_the_same_address_from_a_new_pool():
    one, other = (AddressPool(DEFAULT_RANGE, "singles") for _ in range(2))
    other.take("somebody else")
    assert one.take("shop.db") == other.take("shop.db")


def test_addresses_from_an_earlier_range_are_never_allocated():
    singles, subnets = (AddressPool("10.9.0.0/24", part) for part in ("singles", "subnets"))
    for pool in singles, subnets:
        pool.mark_taken(["10.9.0.8/29", "10.9.0.43", "10.200.0.8/29", "10.200.0.1"])
    assert (singles.free, subnets.free) == (31 - 8, 28 - 1)
    assert "10.9.0.12" not in take_all(singles)
    assert "10.9.0.40/29" not in take_all(subnets)
