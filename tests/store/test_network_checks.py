"""Workers put the network's records into commands, so each value is checked strictly."""

import pytest
from msgspec.structs import replace

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import Settings
from serviced_sched.model.network import Group, Subnet
from serviced_sched.model.network_records import (
    Ingress,
    IngressPort,
    NetworkMember,
    NetworkRecord,
    Peer,
    ServiceEndpoints,
)
from serviced_sched.store import layout, records
from tests.support.builders import networked_host

HOST = networked_host("a")
GROUP = Group("shop", ("@edge", "shop.back.end"))
SUBNET = Subnet("10.192.32.8/29", GROUP, (1, 0, 2))
MEMBER = NetworkMember(
    0, "a.example", "10.192.32.10", "serving", ((80, "tcp", 8080),), ("db.local",)
)
PORT = IngressPort(80, "tcp", "shop.web")
VALID = {
    "hosts/a": HOST,
    "assignments/a": HostAssignments(1, 3, cluster="c", subnets=(SUBNET,)),
    "endpoints/shop.db": ServiceEndpoints("10.192.0.1", (MEMBER,), ("fd00::1",), ((53, "udp"),)),
    "networks/@edge": NetworkRecord({"a": (SUBNET.cidr,)}, {"shop.db": ("pg.internal",)}),
    "peers/a": Peer("a.example", "10.192.0.2", HOST.network),
    "ingress/ports": Ingress((PORT, replace(PORT, protocol="udp")), ("a",)),
    "meta/settings": Settings(network_range="100.64.0.0/10"),
}
ADDRESSES = ["", "10.0.0", "10.0.0.256", "010.0.0.1", "10.0.0.1\n", "127.0.0.1", "224.0.0.1", "::1"]
CIDRS = ["10.0.0.0/8", "10.0.0.4/29", "10.0.0.8", "10.0.0.8/29 }", "169.254.0.8/29"]
NAMES = ["", "a b", "-a", "a\n", "a;b"]
NETWORKS = [
    {"public_key": "short="},
    {"public_key": "A" * 42 + "\n="},
    {"port": 0},
    {"port": 65534},
]
INVALID = [
    *(("hosts/a", {"network": replace(HOST.network, **each)}) for each in NETWORKS),
    *(("peers/a", {"network": replace(HOST.network, **each)}) for each in NETWORKS),
    ("peers/a", {"network": replace(HOST.network, public_key="")}),
    *(("peers/a", {"address": each}) for each in [*NAMES, "fe80::1%eth0 x"]),
    *(("peers/a", {"tunnel_address": each}) for each in ADDRESSES),
    *(("assignments/a", {"subnets": (replace(SUBNET, cidr=each),)}) for each in CIDRS),
    ("assignments/a", {"subnets": (SUBNET, replace(SUBNET, serials=(9,)))}),
    ("assignments/a", {"subnets": (replace(SUBNET, serials=(1, 1)),)}),
    ("assignments/a", {"subnets": (replace(SUBNET, serials=(1, 2, 3, 4, 5, 6)),)}),
    ("assignments/a", {"subnets": (replace(SUBNET, joining=("a b",)),)}),
    ("assignments/a", {"subnets": (replace(SUBNET, group=Group("shop", ("../x",))),)}),
    ("assignments/a", {"subnets": (replace(SUBNET, group=Group("a b", ())),)}),
    *(("endpoints/shop.db", {"address": each}) for each in ADDRESSES[1:]),
    *(("endpoints/shop.db", {"members": (replace(MEMBER, address=a),)}) for a in ADDRESSES),
    *(("endpoints/shop.db", {"members": (replace(MEMBER, host=each),)}) for each in NAMES),
    *(("endpoints/shop.db", {"members": (replace(MEMBER, names=(each,)),)}) for each in NAMES),
    ("endpoints/shop.db", {"members": (replace(MEMBER, ingress=((80, "tcp", 0),)),)}),
    ("endpoints/shop.db", {"hosts": ("a b",)}),
    ("endpoints/shop.db", {"ports": ((65536, "tcp"),)}),
    *(("networks/@edge", {"subnets": {"a": (each,)}}) for each in CIDRS),
    ("networks/@edge", {"subnets": {"a": (SUBNET.cidr,), "b": (SUBNET.cidr,)}}),
    ("networks/@edge", {"subnets": {"a/b": ()}}),
    ("networks/@edge", {"services": {"shop": ()}}),
    ("networks/@edge", {"services": {"shop.db": ("a b",)}}),
    ("ingress/ports", {"ports": (PORT, PORT)}),
    ("ingress/ports", {"ports": (replace(PORT, published=0),)}),
    ("ingress/ports", {"ports": (replace(PORT, service="a.b.c"),)}),
    ("ingress/ports", {"hosts": ("a b",)}),
    ("meta/settings", {"network_range": "10.0.0.0/30"}),
]


def read(key, value):
    return layout.decode_checked(key, layout.encode(value), records.kind_of(key))


def test_valid_records_are_read():
    assert {key: read(key, value) for key, value in VALID.items()} == VALID


@pytest.mark.parametrize(("key", "fields"), INVALID)
def test_an_invalid_value_makes_its_record_corrupt(key, fields):
    with pytest.raises(layout.CorruptRecord):
        read(key, replace(VALID[key], **fields))
