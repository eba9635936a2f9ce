"""Devices, such as GPUs, and the shares of them that instances use."""

from collections.abc import Iterable

from serviced_sched.model.value import Value

WHOLE = 1000  # a share is counted in thousandths of one device
MAX_DEVICES = 256  # of one host

_CLAIM = "device:"


class Device(Value, frozen=True):
    id: str  # unique on its host; by default its kind and number, like gpu0
    kind: str
    model: str = ""
    path: str = ""  # a device file; with neither this nor `cdi`, Docker is asked for it by id
    cdi: str = ""  # its name in the Container Device Interface, like vendor.com/fpga=0


class DeviceRequest(Value, frozen=True):
    kind: str
    count: int = 1  # how many different devices
    share: int = WHOLE  # the share of each of them
    models: tuple[str, ...] = ()  # empty means any model
    # The next three go to Docker's device driver, as in a Compose file.
    capabilities: tuple[str, ...] = ()  # besides the kind
    driver: str = ""
    options: tuple[tuple[str, str], ...] = ()
    every: bool = False  # take all the suitable devices of the host, and at least `count`

    @property
    def needs_path(self) -> bool:
        """Whether a container can only use devices that have a path or a CDI name."""
        return self.kind != "gpu" and not self.driver


def device_claim(device_id: str, share: int) -> str:
    return f"{_CLAIM}{device_id}={share}"


def claimed_devices(claims: Iterable[str] | None) -> dict[str, int]:
    """Returns the claimed share of each device, by device id."""
    parts = (c.removeprefix(_CLAIM).rpartition("=") for c in claims or () if c.startswith(_CLAIM))
    return {device_id: int(share) for device_id, _, share in parts if share.isdecimal()}
