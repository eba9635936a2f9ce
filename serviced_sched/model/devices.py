"""Cards, such as GPUs, and the parts of them that instances are given."""

from collections.abc import Iterable

from serviced_sched.model.value import Value

WHOLE = 1000  # shares are in thousandths of one card

_CLAIM = "device:"


class Device(Value, frozen=True):
    id: str  # unique on its host; by default its kind and number, like gpu0
    kind: str
    model: str = ""
    path: str = ""  # a device file; with neither this nor `cdi`, Docker is asked for it by id
    cdi: str = ""  # its name in the Container Device Interface, like vendor.com/fpga=0


class DeviceRequest(Value, frozen=True):
    kind: str
    count: int = 1  # of different cards
    share: int = WHOLE  # of each
    models: tuple[str, ...] = ()  # empty: any
    # For Docker's device driver, as in a Compose file.
    capabilities: tuple[str, ...] = ()  # besides the kind
    driver: str = ""
    options: tuple[tuple[str, str], ...] = ()
    every: bool = False  # it takes all the suitable cards of its host, and at least `count`

    @property
    def needs_path(self) -> bool:
        """Whether a container can only be given cards that have a path or a CDI name."""
        return self.kind != "gpu" and not self.driver


def device_claim(device_id: str, share: int) -> str:
    return f"{_CLAIM}{device_id}={share}"


def claimed_devices(claims: Iterable[str] | None) -> dict[str, int]:
    """Each card's id, with the share of it."""
    parts = (c.removeprefix(_CLAIM).rpartition("=") for c in claims or () if c.startswith(_CLAIM))
    return {device_id: int(share) for device_id, _, share in parts if share.isdecimal()}
