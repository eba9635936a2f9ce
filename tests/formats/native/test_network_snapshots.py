"""The keys of a snapshot that describe the cluster network."""

import json

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.errors import BadInput
from tests.support.builders import addresses

CLUSTER = """
settings: {network_range: 10.9.0.0/24}
networks: {back: {}}
services:
  - {name: web, image: web, instances: 7}
  - {name: db, image: db, networks: [back]}
hosts:
  - {name: a}
  - {name: b, network: vxlan}
  - {name: c, network: local}
  - {name: d, runtimes: [process]}
  - {name: e, faults: {network: no nft}}
"""


@pytest.fixture
def snapshot(write):
    return lambda text: load_snapshot(write(text))[0]


def test_a_hosts_network_has_the_same_default_as_an_agents(snapshot):
    cluster = snapshot(CLUSTER)
    kinds = [cluster.network_kind(host) for host in cluster.hosts.values()]
    assert kinds == ["wireguard", "vxlan", "local", "local", "wireguard"]


def test_networks_subnets_and_the_range_are_read_back_as_written(snapshot):
    before = preview(snapshot(CLUSTER), 0).outcome
    after = snapshot(json.dumps(snapshot_document(before, 0)))
    assert (after.hosts, after.settings) == (before.hosts, before.settings)
    assert addresses(after) == addresses(before) != {}
    for name in "ab":
        assert set(after.host_assignments[name].subnets) == set(
            before.host_assignments[name].subnets
        )


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ("10.9.0.34", "10.9.0.34", "its address is at .* too"),
        ("10.9.0.34", "10.9.0.35", "in a subnet of another host"),
        ("10.9.0.34", "10.9.0.41", "cannot be a container's address"),
        ("10.9.0.34", "db", "not an IPv4 address"),
    ],
)
def test_invalid_or_conflicting_addresses_are_refused(snapshot, first, second, why):
    placements = f"""placements:
  - {{service: web, host: a, address: {first}}}
  - {{service: db, host: b, address: {second}}}"""
    with pytest.raises(BadInput, match=why):
        snapshot(CLUSTER + placements)


def test_a_range_that_cannot_work_is_refused(snapshot):
    with pytest.raises(BadInput, match="wrong size"):
        snapshot(CLUSTER.replace("/24", "/28"))
