"""The keys of a service that are passed on to Docker. They are written as in a Compose file."""

import re
import shlex
from ipaddress import ip_address
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, field_validator

from serviced_sched.formats.native.devices import CdiName
from serviced_sched.formats.native.entry import Entry, one_or_more
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.task import TaskEntry
from serviced_sched.formats.native.values import (
    COMMAND_SCHEMA,
    MAX_WHOLE,
    AbsolutePath,
    Environment,
    Flag,
    Labels,
    Options,
    Size,
    Text,
    Whole,
    as_command,
    parse_whole,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.container_options import DEFAULT_LOG_DRIVER, ContainerOptions
from serviced_sched.model.placeholders import fill_example
from serviced_sched.model.task import Task
from serviced_sched.model.units import parse_duration, parse_size

OPTION_KEYS = ContainerOptions.__struct_fields__

_UNLIMITED = -1
# Docker asks three servers at most, and the first is the agent, which knows the services' names.
_MOST_DNS_SERVERS = 2
_HOSTNAME = re.compile(r"(\w[\w.-]{0,63})?", re.ASCII)


def _matching(pattern: str, fix: str) -> PlainValidator:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{quoted(text)} is not supported; {fix}")
        return text

    return scalar(parse)


def _namespace(*modes: str) -> PlainValidator:
    fix = f"give {' or '.join(modes)}, or run the programs that share it in one container"
    return _matching(f"({'|'.join(modes)})?", fix)


def _hostname(text: str) -> str:
    if not _HOSTNAME.fullmatch(fill_example(text)):
        raise ValueError(
            f"{quoted(text)} is not a host name; give up to 64 letters, digits, dots and dashes"
        )
    return text


def _address(text: str) -> str:
    try:
        return str(ip_address(text.strip()))
    except ValueError:
        raise ValueError(f"{quoted(text)} is not an IP address; write it like 10.0.0.2") from None


def _microseconds(text: str) -> int:
    number = text.strip().removesuffix("us")
    if number.lstrip("-").isdecimal():
        return parse_whole(number, _UNLIMITED, MAX_WHOLE)
    return round(parse_duration(text) * 1_000_000)


def _swap_limit(text: str) -> int:
    return _UNLIMITED if text.strip() == str(_UNLIMITED) else parse_size(text)


def _hook_words(value: object) -> tuple[str, ...]:
    command = as_command(value)
    try:
        words = tuple(shlex.split(command)) if isinstance(command, str) else command
    except ValueError:
        raise ValueError("cannot be split into words; fix the quoting, or write a list") from None
    if not words:
        raise ValueError("is empty; give the command to run")
    return words


# An override file repeats the items of the file before it.
_DISTINCT = AfterValidator(lambda items: tuple(dict.fromkeys(items)))
_STRING = typed("string")
_Address = Annotated[str, scalar(_address), _STRING]
_Word = Annotated[str, _matching(r"\S+", "give one word"), typed("string", "integer")]
_Words = Annotated[tuple[_Word, ...], one_or_more(_Word), _DISTINCT]
_HostMode = Annotated[str, _namespace("host"), _STRING]
_Microseconds = Annotated[int, scalar(_microseconds), typed("string", "integer")]
_Weight = Annotated[int, whole(10, 1000)]
_MacAddress = Annotated[
    str,
    _matching(
        r"([0-9A-Fa-f]{2}((:[0-9A-Fa-f]{2}){5}|(-[0-9A-Fa-f]{2}){5}))?",
        "write it like 02:42:ac:11:00:02",
    ),
]
_Platform = Annotated[str, _matching(r"([\w-]+(/[\w.-]+){0,2})?", "write it like linux/arm64")]
_CpuSet = Annotated[str, _matching(r"(\d+(-\d+)?(,\d+(-\d+)?)*)?", "write it like 0-3 or 0,1")]
_DeviceRule = Annotated[
    str, _matching(r"[abc] (\d+|\*):(\d+|\*) [rwm]{1,3}", "write it like 'c 188:* rmw'"), _STRING
]


class LoggingEntry(Entry):
    """Where Docker sends the container's output."""

    driver: _Word = Field(DEFAULT_LOG_DRIVER, description="One of Docker's log drivers.")
    options: Options = Field(default_factory=dict, description="The driver's options.")


class HookEntry(Entry):
    """A command that is run in the container."""

    command: Annotated[tuple[str, ...], PlainValidator(_hook_words), COMMAND_SCHEMA]
    user: Text = ""
    privileged: Flag = False
    working_dir: Text = ""
    environment: Environment = Field(default_factory=dict)


class DeviceRateEntry(Entry):
    path: AbsolutePath
    rate: Size = Field(description="Bytes or operations in a second.")


class DeviceWeightEntry(Entry):
    path: AbsolutePath
    weight: _Weight


class BlockIoEntry(Entry):
    """The container's share of its host's disks, and its limits on each."""

    weight: _Weight | None = None
    weight_device: tuple[DeviceWeightEntry, ...] = ()
    device_read_bps: tuple[DeviceRateEntry, ...] = ()
    device_write_bps: tuple[DeviceRateEntry, ...] = ()
    device_read_iops: tuple[DeviceRateEntry, ...] = ()
    device_write_iops: tuple[DeviceRateEntry, ...] = ()


class ContainerEntry(TaskEntry):
    hostname: Annotated[str, scalar(_hostname), _STRING] = Field("", description="Its host name.")
    domainname: Text = Field("", description="Its domain name.")
    mac_address: Annotated[_MacAddress, _STRING] = Field("", description="On its app's network.")
    dns: Annotated[tuple[_Address, ...], one_or_more(_Address), _DISTINCT] = Field(
        (), description="The servers for names that are not services."
    )
    dns_opt: _Words = Field((), description="Options for /etc/resolv.conf.")
    dns_search: _Words = Field((), description="Domains to search, in place of the host's.")
    logging: LoggingEntry | None = None
    runtime: Text = Field("", description="One of the engine's OCI runtimes, like runsc.")
    platform: Annotated[_Platform, _STRING] = Field("", description="The image's platform.")
    annotations: Labels = Field(default_factory=dict, description="For the OCI runtime.")
    storage_opt: Options = Field(default_factory=dict, description="For the storage driver.")
    group_add: _Words = Field((), description="Further groups of its user.")
    tty: Flag = Field(False, description="Give it a terminal.")
    stdin_open: Flag = Field(False, description="Keep its standard input open.")
    ipc: Annotated[str, _namespace("private", "shareable", "none", "host"), _STRING] = Field(
        "", description="Its IPC namespace: private, shareable, none or host."
    )
    pid: _HostMode = Field("", description="With `host` it sees its host's processes.")
    uts: _HostMode = Field("", description="With `host` it has its host's name.")
    userns_mode: _HostMode = Field("", description="With `host` its users are not remapped.")
    cgroup: Annotated[str, _namespace("private", "host"), _STRING] = Field(
        "", description="Its cgroup namespace: private or host."
    )
    cgroup_parent: Text = Field("", description="The cgroup that it is put in.")
    cpuset: Annotated[_CpuSet, typed("string", "integer")] = Field(
        "", description="The cores that it may use, like 0-3."
    )
    cpu_shares: Whole = Field(0, description="Its weight when CPU is short; 1024 is usual.")
    cpu_period: _Microseconds = Field(0, description="The period of `cpu_quota`.")
    cpu_quota: _Microseconds = Field(0, description="Its CPU time in each period.")
    cpu_rt_period: _Microseconds = Field(0, description="The period of `cpu_rt_runtime`.")
    cpu_rt_runtime: _Microseconds = Field(0, description="Its real-time CPU time in each period.")
    memswap_limit: Annotated[int, scalar(_swap_limit), typed("string", "integer")] = Field(
        0, description="Its limit on memory and swap together; -1 is unlimited swap."
    )
    mem_swappiness: Annotated[int, whole(0, 100)] | None = Field(
        None, description="How readily its memory is swapped out."
    )
    oom_kill_disable: Flag = Field(False, description="It is not killed for lack of memory.")
    oom_score_adj: Annotated[int, whole(-1000, 1000)] = Field(
        0, description="Higher ones are killed first when memory is short."
    )
    blkio_config: BlockIoEntry | None = None
    device_cgroup_rules: Annotated[tuple[_DeviceRule, ...], _DISTINCT] = Field(
        (), description="Devices that it may open, like 'c 188:* rmw'."
    )
    cdi_devices: Annotated[tuple[CdiName, ...], _DISTINCT] = Field(
        (), description="Devices by their CDI names, like vendor.com/class=name."
    )
    post_start: tuple[HookEntry, ...] = Field((), description="Commands to run after each start.")
    pre_stop: tuple[HookEntry, ...] = Field((), description="Commands to run before it is stopped.")

    @field_validator("dns")
    @classmethod
    def _leave_room_for_the_agent(
        cls, servers: tuple[str, ...], info: ValidationInfo
    ) -> tuple[str, ...]:
        if len(servers) > _MOST_DNS_SERVERS and info.data.get("network_mode") == "bridge":
            raise ValueError(
                "Docker asks three servers at most, and one must answer for the services' names; "
                f"list at most {_MOST_DNS_SERVERS}"
            )
        return servers

    @field_validator("dns_opt")
    @classmethod
    def _keep_short_names(cls, options: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        has_ndots = any(option.startswith("ndots") for option in options)
        if has_ndots and info.data.get("network_mode") == "bridge":
            raise ValueError("with ndots, services are not found by their short names; remove it")
        return options

    @field_validator("mac_address")
    @classmethod
    def _has_an_interface(cls, address: str, info: ValidationInfo) -> str:
        if address and (mode := info.data.get("network_mode", "bridge")) != "bridge":
            raise ValueError(f"cannot be set with network_mode: {mode}; remove one of them")
        return address

    @field_validator("uts")
    @classmethod
    def _has_one_name(cls, mode: str, info: ValidationInfo) -> str:
        if mode and info.data.get("hostname"):
            raise ValueError("gives it its host's name; remove this or `hostname`")
        return mode

    @field_validator("cpu_period", "cpu_quota")
    @classmethod
    def _is_the_only_cpu_limit(cls, value: int, info: ValidationInfo) -> int:
        if value > 0 and (limits := info.data.get("limits")) and limits.cpu:
            raise ValueError("is a second limit on CPU; remove this or the limit in cores")
        return value

    @field_validator("memswap_limit")
    @classmethod
    def _includes_the_memory(cls, total: int, info: ValidationInfo) -> int:
        limits = info.data.get("limits")
        if total > 0 and not (limits and 0 < limits.memory <= total):
            raise ValueError("counts memory and swap together; give a memory limit no larger")
        return total

    def task(self) -> Task:
        task = super().task()
        if not (written := self.model_fields_set.intersection(OPTION_KEYS)):
            return task
        keys = {key: _plain(getattr(self, key)) for key in written}
        return replace(task, container=msgspec.convert(keys, ContainerOptions))


def _plain(value: Any) -> object:
    """The entries have the same keys as the model's values."""
    if isinstance(value, Entry):
        return {key: _plain(getattr(value, key)) for key in value.model_fields_set}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
