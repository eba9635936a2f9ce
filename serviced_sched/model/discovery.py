"""Where a service can be reached."""

from ipaddress import ip_address

from serviced_sched.model.task import Protocol
from serviced_sched.model.value import Value

ZONE = "serviced.internal"  # a service is NAME.APP in it


class Backend(Value, frozen=True):
    """One published port of a healthy instance."""

    index: int
    host: str
    address: str  # an IP address, or a host's name
    port: int
    target: int
    protocol: Protocol = "tcp"

    @property
    def authority(self) -> str:
        """As in a URL."""
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.port}"


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
