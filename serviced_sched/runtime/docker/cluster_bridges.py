"""Keeps a Docker network for each subnet of the cluster network that this host uses."""

from contextlib import AbstractContextManager
from functools import partial
from ipaddress import ip_network

from docker import APIClient
from docker.types import IPAMConfig, IPAMPool
from docker.utils import version_gte

from serviced_sched.model.network import Attachment, bridge_of, gateway_of, subnet_of
from serviced_sched.runtime.docker.container import CLUSTER_BRIDGE_PREFIX, PREFIX, Document, Owner
from serviced_sched.runtime.docker.network_guard import NetworkGuard, guard_of, subnets_of
from serviced_sched.runtime.interface import RuntimeFailure

MTU_OPTION = "com.docker.network.driver.mtu"
_BRIDGE = "com.docker.network.bridge"
_MASQUERADE = f"{_BRIDGE}.enable_ip_masquerade"
_DOCKER_28 = "1.48"  # its API version


class ClusterBridges:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner

    def joining(self, api: APIClient, attachment: Attachment) -> AbstractContextManager[Document]:
        """Yields the Docker network, which is not removed before the block ends."""
        guard = guard_of(self._network_name(subnet_of(attachment.address)))
        return guard.joining(
            partial(self._ensure, api, guard, attachment), partial(self.prune, api, guard.name)
        )

    def prune(self, api: APIClient, name: str) -> None:
        """Removes the network if it is a cluster bridge and has no container."""
        if name.startswith(CLUSTER_BRIDGE_PREFIX):
            guard = guard_of(name)
            with guard.lock:
                if guard.is_unused(api):
                    guard.remove(api)

    def recover(self, api: APIClient) -> None:
        """Removes the bridges that the previous agent left empty."""
        for network in api.networks(filters={"label": self._owner.label_filters()}):
            self.prune(api, network["Name"])

    def _network_name(self, cidr: str) -> str:
        first, host, cluster = cidr.partition("/")[0], self._owner.host, self._owner.cluster
        return f"{CLUSTER_BRIDGE_PREFIX}{first}.{host}.{cluster[:12]}"

    def _ensure(self, api: APIClient, guard: NetworkGuard, attachment: Attachment) -> Document:
        cidr, options = subnet_of(attachment.address), _bridge_options(attachment, api.api_version)
        if found := guard.find(api):
            if options.items() <= found["Options"].items():
                return found
            if guard.joiners or not guard.remove(api):
                # The old MTU is accepted until the bridge's containers have gone. A different
                # setting for access to the outside is not.
                if found["Options"].get(_MASQUERADE) == options[_MASQUERADE]:
                    return found
                raise _subnet_conflict(found, cidr)
        _clear_subnet(api, cidr)
        labels = {"cluster": self._owner.cluster, "host": self._owner.host, "subnet": cidr}
        created = api.create_network(
            guard.name,
            "bridge",
            options,
            IPAMConfig(pool_configs=[IPAMPool(cidr, gateway=gateway_of(cidr))]),
            check_duplicate=True,
            labels={f"{PREFIX}.{key}": value for key, value in labels.items()},
        )
        network: Document = api.inspect_network(created["Id"])
        return network


def _bridge_options(attachment: Attachment, api_version: str) -> dict[str, str]:
    """Returns the bridge's options. Docker's `internal` flag would cut off other hosts too."""
    options = {
        f"{_BRIDGE}.name": bridge_of(subnet_of(attachment.address)),
        # Docker then loads br_netfilter, and drops all that the cluster's rules have not accepted.
        f"{_BRIDGE}.enable_icc": "false",
        _MASQUERADE: "false" if attachment.internal else "true",
        MTU_OPTION: str(attachment.mtu),
        "com.docker.network.enable_ipv6": "false",  # whatever the daemon's default is
    }
    if version_gte(api_version, _DOCKER_28):
        # Otherwise Docker drops packets from other hosts before the cluster's rules see them.
        options[f"{_BRIDGE}.gateway_mode_ipv4"] = "nat-unprotected"
    return options


def _clear_subnet(api: APIClient, cidr: str) -> None:
    """Removes unused networks that any cluster has left on these addresses."""
    wanted = ip_network(cidr)
    for network in api.networks():
        if any(wanted.overlaps(ip_network(each, strict=False)) for each in subnets_of(network)):
            is_ours = f"{PREFIX}.cluster" in (network["Labels"] or {})
            if not (is_ours and guard_of(network["Name"]).remove(api)):
                raise _subnet_conflict(network, cidr)


def _subnet_conflict(network: Document, cidr: str) -> RuntimeFailure:
    return RuntimeFailure(
        f"another Docker network uses the addresses {cidr}; remove it, or choose another "
        f"network range for the cluster: {network['Name']}"
    )
