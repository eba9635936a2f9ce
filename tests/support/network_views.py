"""A host's view of the cluster network, made by hand."""

from serviced_sched.model.network import Group, HostNetwork, gateway_of, subnet_of
from serviced_sched.model.network_records import NetworkMember, Peer
from serviced_sched.model.network_view import LocalContainer


def container(address, app="shop", networks=("shop.default",), internal=False, **keys):
    group, serial = Group(app, tuple(networks), internal), int(address.rpartition(".")[2])
    keys = {"name_server": gateway_of(subnet_of(address))} | keys
    return LocalContainer(serial, f"{app}.client", 0, address, group, **keys)


def member(index, address, host="b", serving=True, **keys):
    return NetworkMember(index, host, address, "serving" if serving else "idle", **keys)


def peer(number, kind="wireguard"):
    key = f"{number:042}A="
    return Peer(f"198.51.100.{number}", f"10.192.0.{number}", HostNetwork(kind, key, 4981))
