"""Where a service can be reached."""

from ipaddress import ip_address

from serviced_sched.model.names import check_name, is_name
from serviced_sched.model.task import Protocol
from serviced_sched.model.value import Value

ZONE = "serviced.internal"  # a service is NAME.APP in it
OWN_RECORD = "@"  # no DNS name leads to a record with this prefix
_MAX_ALIAS_LENGTH = 200  # leaves room in a DNS name for a prefix and a search domain


class Backend(Value, frozen=True):
    """One published port of a healthy instance."""

    index: int
    host: str
    address: str  # an IP address, or a host's name
    port: int
    target: int
    protocol: Protocol = "tcp"
    # These are set only in the leader's records, whose names are in lower case.
    service: str = ""  # its key
    ambiguous: bool = False  # an app whose name differs only in case has the record's name too

    @property
    def authority(self) -> str:
        """As in a URL."""
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.port}"


def own_record(key: str) -> str:
    """The name of a service's record of backends, when another service has the usual one."""
    return f"{OWN_RECORD}{key}"


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def is_alias(text: str) -> bool:
    """A name in the cluster's own zone is not, since it could pass for another app's service."""
    is_reserved = f".{text.lower()}".endswith(f".{ZONE}") or text == "localhost"
    return len(text) <= _MAX_ALIAS_LENGTH and all(map(is_name, text.split("."))) and not is_reserved


def check_alias(name: str) -> str:
    if "." not in name:
        return check_name(name)
    if not is_alias(name):
        raise ValueError(
            f"{name!r} is not a valid alias; join names with dots, like chat.internal, in up to "
            f"{_MAX_ALIAS_LENGTH} characters and outside {ZONE}"
        )
    return name
