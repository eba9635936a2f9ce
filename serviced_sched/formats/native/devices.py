"""The devices, such as GPUs, that a host has and that a service asks for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import count
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from serviced_sched.formats.native.entry import Entry, one_or_more, spend
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import (
    AbsolutePath,
    HostName,
    Name,
    Options,
    Text,
    json_type,
    parse_whole,
    scalar,
    whole_number,
)
from serviced_sched.model import limits
from serviced_sched.model.devices import MAX_DEVICES, WHOLE, Device, DeviceRequest
from serviced_sched.model.names import check_host_name

_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+")
CDI_NAME = re.compile(r"[\w.-]+/[\w.-]+=[\w.:-]+", re.ASCII)


def _parse_cdi_name(text: str) -> str:
    if not CDI_NAME.fullmatch(text):
        raise ValueError(f"{quote(text)} is not a CDI name; write it like vendor.com/fpga=0")
    return text


CdiName = Annotated[str, scalar(_parse_cdi_name), json_type("string")]


def _parse_share(text: str) -> int:
    # The share is rounded down, so that three shares of 0.3334 still fit one device.
    if not _DECIMAL.fullmatch(text.strip()) or not 1 <= Decimal(text.strip()) * WHOLE <= WHOLE:
        raise ValueError(
            f"{quote(text)} is not a share from 0.001 to 1; give the part of a device, like 0.5"
        )
    return int(Decimal(text.strip()) * WHOLE)


def _parse_count(text: str) -> int | str:
    return "all" if text.strip().lower() == "all" else parse_whole(text, 1, MAX_DEVICES)


class DeviceRequestEntry(Entry):
    """The devices of one kind that each instance gets."""

    kind: Name = Field(description="The kind as the hosts name it, like gpu.")
    count: Annotated[int | Literal["all"], scalar(_parse_count), json_type("integer", "string")] = (
        Field(
            1,
            description="How many different devices, or `all` for every suitable one on the host.",
        )
    )
    share: Annotated[int, scalar(_parse_share), json_type("number")] = Field(
        default_factory=lambda: WHOLE, description="The part of each device; 1 by default."
    )
    models: Annotated[tuple[Text, ...], one_or_more(Text)] = Field(
        (), description="The acceptable models; by default any."
    )
    capabilities: Annotated[tuple[Text, ...], one_or_more(Text)] = Field(
        (), description="Additional capabilities to ask Docker's device driver for, like video."
    )
    driver: Text = Field("", description="The device driver; by default Docker chooses it.")
    options: Options = Field(default_factory=dict, description="The device driver's options.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_device_file(cls, value: object) -> object:
        if isinstance(value, str) and value.startswith("/"):
            raise ValueError(
                f"{quote(value)} is a device file; list it under `host_devices`, "
                "or ask for a device like `- kind: gpu`"
            )
        return value

    def to_request(self) -> DeviceRequest:
        return DeviceRequest(
            self.kind,
            1 if self.count == "all" else self.count,
            self.share,
            tuple(dict.fromkeys(self.models)),
            tuple(dict.fromkeys(each for each in self.capabilities if each != self.kind)),
            self.driver,
            tuple(sorted(self.options.items())),
            every=self.count == "all",
        )


def _check_one_per_kind(entries: tuple[DeviceRequestEntry, ...]) -> tuple[DeviceRequestEntry, ...]:
    if kind := _find_duplicate(entry.kind for entry in entries):
        raise ValueError(f"{kind} is asked for twice; keep one entry, with a count")
    return entries


class DeviceEntry(Entry):
    """One device of a host, or several identical ones."""

    kind: Name = Field(description="Like gpu or fpga.")
    count: Annotated[int, whole_number(0, MAX_DEVICES)] = 1
    id: HostName | None = Field(None, description="By default its kind and number, like gpu0.")
    model: Text = ""
    path: AbsolutePath | None = Field(None, description="Its device file.")
    cdi: CdiName = Field("", description="Its CDI name, like vendor.com/fpga=0.")

    @model_validator(mode="after")
    def _check_single_device(self) -> Self:
        if self.count != 1 and (self.id or self.path or self.cdi):
            raise ValueError("an id or a path names one device; remove count, and list each device")
        return self


def build_devices(entries: tuple[DeviceEntry, ...]) -> tuple[Device, ...]:
    """Returns a host's devices. Raises ValueError.

    A device without an id gets its kind and the lowest number that no other entry uses.
    """
    if (total := sum(entry.count for entry in entries)) > MAX_DEVICES:
        raise ValueError(f"{total} devices are too many; list at most {MAX_DEVICES} for a host")
    named = {entry.id for entry in entries}
    numbers: dict[str, Iterator[int]] = defaultdict(count)

    def next_id(kind: str) -> str:
        ids = (f"{kind}{number}" for number in numbers[kind])
        return check_host_name(next(device_id for device_id in ids if device_id not in named))

    devices = tuple(
        Device(
            entry.id or next_id(entry.kind), entry.kind, entry.model, entry.path or "", entry.cdi
        )
        for entry in entries
        for _ in range(entry.count)
    )
    if device_id := _find_duplicate(device.id for device in devices):
        raise ValueError(f"two devices have the id {device_id}; change one of them")
    return devices


def _check_host_devices(
    entries: tuple[DeviceEntry, ...], info: ValidationInfo
) -> tuple[DeviceEntry, ...]:
    spend(info, limits.DEVICES, len(build_devices(entries)))
    return entries


def _find_duplicate(names: Iterable[str]) -> str:
    return next((name for name, uses in Counter(names).items() if uses > 1), "")


DeviceRequests = Annotated[tuple[DeviceRequestEntry, ...], AfterValidator(_check_one_per_kind)]
HostDevices = Annotated[tuple[DeviceEntry, ...], AfterValidator(_check_host_devices)]
