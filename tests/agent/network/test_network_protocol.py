import msgspec

from serviced_sched.agent.network.protocol import identity_of
from serviced_sched.model.network_view import NetworkSettings


def test_the_daemons_identity_is_the_same_when_a_flag_repeats_a_default():
    kind = b"wireguard".decode()  # as from a command line: equal to the default, but another object
    given = NetworkSettings(kind, dns_upstream=(("192.0.2.1", 53),))
    read = msgspec.json.decode(msgspec.json.encode(given), type=NetworkSettings)

    assert identity_of(read) == identity_of(given) != identity_of(NetworkSettings("vxlan"))
