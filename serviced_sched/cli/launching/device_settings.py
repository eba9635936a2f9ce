"""An agent's `device` setting, which has the keys of a host's `devices` in a definition file."""

import re

from serviced_sched.formats.native.devices import DeviceEntry, devices_of
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.source import Source
from serviced_sched.model.devices import Device

_BETWEEN_KEYS = re.compile(r",(?=\s*[\w-]+\s*=)")  # a comma may be part of a model


def as_device_text(item: object) -> object:
    """A map from the settings file as the flag would give it. Anything else is left as it is."""
    if isinstance(item, dict) and all(isinstance(value, str | None) for value in item.values()):
        return ",".join(f"{key}={value}" for key, value in item.items() if value is not None)
    return item


def parse_devices(texts: list[str]) -> tuple[Device, ...]:
    return devices_of(tuple(DeviceEntry.read(Source(_keys(text)), Context()) for text in texts))


def _keys(text: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for pair in _BETWEEN_KEYS.split(text):
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise ValueError(f"{text!r} is not a device; write it like kind=gpu,model=T4,count=2")
        if keys.setdefault(key, value) != value:
            raise ValueError(f"{key} is given two values; give each device apart")
    return keys
