"""The cards that a host has, and those that a service asks for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import count
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from serviced_sched.formats.native.entry import Entry, one_or_more, spend
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    AbsolutePath,
    HostName,
    Name,
    Options,
    Text,
    parse_whole,
    scalar,
    typed,
    whole,
)
from serviced_sched.model import limits
from serviced_sched.model.devices import WHOLE, Device, DeviceRequest
from serviced_sched.model.names import check_host_name

MAX_DEVICES = 256

_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+")
CDI_NAME = re.compile(r"[\w.-]+/[\w.-]+=[\w.:-]+", re.ASCII)


def _cdi_name(text: str) -> str:
    if not CDI_NAME.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a CDI name; write it like vendor.com/fpga=0")
    return text


CdiName = Annotated[str, scalar(_cdi_name), typed("string")]


def _share(text: str) -> int:
    # Rounded down, so that three shares of 0.3334 still fit one card.
    if not _DECIMAL.fullmatch(text.strip()) or not 1 <= Decimal(text.strip()) * WHOLE <= WHOLE:
        raise ValueError(
            f"{quoted(text)} is not a share from 0.001 to 1; give the part of each card, like 0.5"
        )
    return int(Decimal(text.strip()) * WHOLE)


def _count(text: str) -> int | str:
    return "all" if text.strip().lower() == "all" else parse_whole(text, 1, MAX_DEVICES)


class DeviceRequestEntry(Entry):
    """Cards of one kind that each instance is given."""

    kind: Name = Field(description="As the hosts name it, like gpu.")
    count: Annotated[int | Literal["all"], scalar(_count), typed("integer", "string")] = Field(
        1, description="Of different cards, or `all` for every suitable card of its host."
    )
    share: Annotated[int, scalar(_share), typed("number")] = Field(
        default_factory=lambda: WHOLE, description="The part of each card; 1 by default."
    )
    models: Annotated[tuple[Text, ...], one_or_more(Text)] = Field(
        (), description="Those that will do; by default any."
    )
    capabilities: Annotated[tuple[Text, ...], one_or_more(Text)] = Field(
        (), description="What Docker's device driver is asked for besides the kind, like video."
    )
    driver: Text = Field("", description="That driver; by default Docker chooses it.")
    options: Options = Field(default_factory=dict, description="That driver's options.")

    @model_validator(mode="before")
    @classmethod
    def _is_not_a_file(cls, value: object) -> object:
        if isinstance(value, str) and value.startswith("/"):
            raise ValueError(
                f"{quoted(value)} is a device file; list it under `host_devices`, "
                "or ask for a card like `- kind: gpu`"
            )
        return value

    def request(self) -> DeviceRequest:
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


def _one_per_kind(entries: tuple[DeviceRequestEntry, ...]) -> tuple[DeviceRequestEntry, ...]:
    if kind := _repeated(entry.kind for entry in entries):
        raise ValueError(f"{kind} is asked for twice; keep one entry, with a count")
    return entries


class DeviceEntry(Entry):
    """One card of a host, or several that are alike."""

    kind: Name = Field(description="Like gpu or fpga.")
    count: Annotated[int, whole(0, MAX_DEVICES)] = 1
    id: HostName | None = Field(None, description="By default its kind and number, like gpu0.")
    model: Text = ""
    path: AbsolutePath | None = Field(None, description="Its device file.")
    cdi: CdiName = Field("", description="Its CDI name, like vendor.com/fpga=0.")

    @model_validator(mode="after")
    def _names_one_card(self) -> Self:
        if self.count != 1 and (self.id or self.path or self.cdi):
            raise ValueError("an id or a path is one card's; remove count, and list each card")
        return self


def devices_of(entries: tuple[DeviceEntry, ...]) -> tuple[Device, ...]:
    """Those without an id take the lowest numbers of their kind that no other entry names."""
    if (total := sum(entry.count for entry in entries)) > MAX_DEVICES:
        raise ValueError(f"{total} devices are too many; list at most {MAX_DEVICES} for a host")
    named = {entry.id for entry in entries}
    numbers: dict[str, Iterator[int]] = defaultdict(count)

    def next_id(kind: str) -> str:
        ids = (f"{kind}{number}" for number in numbers[kind])
        return check_host_name(next(card for card in ids if card not in named))

    devices = tuple(
        Device(
            entry.id or next_id(entry.kind), entry.kind, entry.model, entry.path or "", entry.cdi
        )
        for entry in entries
        for _ in range(entry.count)
    )
    if card := _repeated(device.id for device in devices):
        raise ValueError(f"two devices have the id {card}; give one another")
    return devices


def _fit_one_host(
    entries: tuple[DeviceEntry, ...], info: ValidationInfo
) -> tuple[DeviceEntry, ...]:
    spend(info, limits.DEVICES, len(devices_of(entries)))
    return entries


def _repeated(names: Iterable[str]) -> str:
    return next((name for name, uses in Counter(names).items() if uses > 1), "")


DeviceRequests = Annotated[tuple[DeviceRequestEntry, ...], AfterValidator(_one_per_kind)]
HostDevices = Annotated[tuple[DeviceEntry, ...], AfterValidator(_fit_one_host)]
