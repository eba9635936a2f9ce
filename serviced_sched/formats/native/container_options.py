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
from serviced_sched.formats.native.source import quote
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
    json_type,
    parse_whole,
    scalar,
    whole_number,
)
from serviced_sched.model.container_options import DEFAULT_LOG_DRIVER, ContainerOptions
from serviced_sched.model.placeholders import fill_example
from serviced_sched.model.task import Task
from serviced_sched.model.units import parse_duration, parse_size

OPTION_KEYS = ContainerOptions.__struct_fields__

_UNLIMITED = -1
# Docker asks three servers at most, and the first is the agent, which knows the services' names.
_MAX_DNS_SERVERS = 2
_HOSTNAME = re.compile(r"(\w[\w.-]{0,63})?", re.ASCII)


def _pattern_validator(pattern: str, fix: str) -> PlainValidator:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{quote(text)} is not supported; {fix}")
        return text

    return scalar(parse)


def _namespace_validator(*modes: str) -> PlainValidator:
    fix = f"give {' or '.join(modes)}, or run the programs that share it in one container"
    return _pattern_validator(f"({'|'.join(modes)})?", fix)


def _parse_hostname(text: str) -> str:
    if not _HOSTNAME.fullmatch(fill_example(text)):
        raise ValueError(
            f"{quote(text)} is not a host name; give up to 64 letters, digits, dots and dashes"
        )
    return text


def _parse_ip_address(text: str) -> str:
    try:
        return str(ip_address(text.strip()))
    except ValueError:
        raise ValueError(f"{quote(text)} is not an IP address; write it like 10.0.0.2") from None


def _parse_microseconds(text: str) -> int:
    number = text.strip().removesuffix("us")
    if number.lstrip("-").isdecimal():
        return parse_whole(number, _UNLIMITED, MAX_WHOLE)
    return round(parse_duration(text) * 1_000_000)


def _parse_swap_limit(text: str) -> int:
    return _UNLIMITED if text.strip() == str(_UNLIMITED) else parse_size(text)


def _parse_hook_command(value: object) -> tuple[str, ...]:
    command = as_command(value)
    try:
        words = tuple(shlex.split(command)) if isinstance(command, str) else command
    except ValueError:
        raise ValueError("cannot be split into words; fix the quoting, or write a list") from None
    if not words:
        raise ValueError("is empty; give the command to run")
    return words


# Duplicates are dropped, because a Compose override file may repeat the items of its base file.
_DISTINCT = AfterValidator(lambda items: tuple(dict.fromkeys(items)))
_STRING = json_type("string")
_Address = Annotated[str, scalar(_parse_ip_address), _STRING]
_Word = Annotated[str, _pattern_validator(r"\S+", "give one word"), json_type("string", "integer")]
_Words = Annotated[tuple[_Word, ...], one_or_more(_Word), _DISTINCT]
_HostMode = Annotated[str, _namespace_validator("host"), _STRING]
_Microseconds = Annotated[int, scalar(_parse_microseconds), json_type("string", "integer")]
_Weight = Annotated[int, whole_number(10, 1000)]
_MacAddress = Annotated[
    str,
    _pattern_validator(
        r"([0-9A-Fa-f]{2}((:[0-9A-Fa-f]{2}){5}|(-[0-9A-Fa-f]{2}){5}))?",
        "write it like 02:42:ac:11:00:02",
    ),
]
_Platform = Annotated[
    str, _pattern_validator(r"([\w-]+(/[\w.-]+){0,2})?", "write it like linux/arm64")
]
_CpuSet = Annotated[
    str, _pattern_validator(r"(\d+(-\d+)?(,\d+(-\d+)?)*)?", "write it like 0-3 or 0,1")
]
_DeviceRule = Annotated[
    str,
    _pattern_validator(r"[abc] (\d+|\*):(\d+|\*) [rwm]{1,3}", "write it like 'c 188:* rmw'"),
    _STRING,
]


class LoggingEntry(Entry):
    """Where Docker sends the container's output."""

    driver: _Word = Field(DEFAULT_LOG_DRIVER, description="One of Docker's log drivers.")
    options: Options = Field(default_factory=dict, description="The driver's options.")


class HookEntry(Entry):
    """A command that is run in the container."""

    command: Annotated[tuple[str, ...], PlainValidator(_parse_hook_command), COMMAND_SCHEMA]
    user: Text = ""
    privileged: Flag = False
    working_dir: Text = ""
    environment: Environment = Field(default_factory=dict)


class DeviceRateEntry(Entry):
    """A limit on the rate of reads or writes for one block device."""

    path: AbsolutePath
    rate: Size = Field(description="Bytes or operations per second.")


class DeviceWeightEntry(Entry):
    """The container's relative share of one block device."""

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
    """Adds the options that go straight to Docker to the keys of `TaskEntry`."""

    hostname: Annotated[str, scalar(_parse_hostname), _STRING] = Field(
        "", description="The container's host name."
    )
    domainname: Text = Field("", description="The container's domain name.")
    mac_address: Annotated[_MacAddress, _STRING] = Field(
        "", description="The MAC address on the app's network."
    )
    dns: Annotated[tuple[_Address, ...], one_or_more(_Address), _DISTINCT] = Field(
        (), description="DNS servers for names that are not services."
    )
    dns_opt: _Words = Field((), description="Options for /etc/resolv.conf.")
    dns_search: _Words = Field((), description="Domains to search, in place of the host's.")
    logging: LoggingEntry | None = None
    runtime: Text = Field("", description="One of the engine's OCI runtimes, like runsc.")
    platform: Annotated[_Platform, _STRING] = Field("", description="The image's platform.")
    annotations: Labels = Field(
        default_factory=dict, description="Annotations for the OCI runtime."
    )
    storage_opt: Options = Field(
        default_factory=dict, description="Options for the storage driver."
    )
    group_add: _Words = Field((), description="Additional groups for the container's user.")
    tty: Flag = Field(False, description="Allocate a terminal.")
    stdin_open: Flag = Field(False, description="Keep standard input open.")
    ipc: Annotated[str, _namespace_validator("private", "shareable", "none", "host"), _STRING] = (
        Field("", description="The IPC namespace: private, shareable, none or host.")
    )
    pid: _HostMode = Field("", description="`host` shares the host's process ids.")
    uts: _HostMode = Field("", description="`host` shares the host's name.")
    userns_mode: _HostMode = Field("", description="`host` turns off user remapping.")
    cgroup: Annotated[str, _namespace_validator("private", "host"), _STRING] = Field(
        "", description="The cgroup namespace: private or host."
    )
    cgroup_parent: Text = Field("", description="The container's parent cgroup.")
    cpuset: Annotated[_CpuSet, json_type("string", "integer")] = Field(
        "", description="The cores that the container may use, like 0-3."
    )
    cpu_shares: Whole = Field(0, description="Relative weight when CPU is short; 1024 is usual.")
    cpu_period: _Microseconds = Field(0, description="The period of `cpu_quota`.")
    cpu_quota: _Microseconds = Field(0, description="The CPU time allowed in each period.")
    cpu_rt_period: _Microseconds = Field(0, description="The period of `cpu_rt_runtime`.")
    cpu_rt_runtime: _Microseconds = Field(0, description="The real-time CPU time in each period.")
    memswap_limit: Annotated[int, scalar(_parse_swap_limit), json_type("string", "integer")] = (
        Field(0, description="The limit on memory and swap together; -1 is unlimited swap.")
    )
    mem_swappiness: Annotated[int, whole_number(0, 100)] | None = Field(
        None, description="How readily the container's memory is swapped out."
    )
    oom_kill_disable: Flag = Field(False, description="Do not kill it when memory runs out.")
    oom_score_adj: Annotated[int, whole_number(-1000, 1000)] = Field(
        0, description="When memory runs out, containers with higher values are killed first."
    )
    blkio_config: BlockIoEntry | None = None
    device_cgroup_rules: Annotated[tuple[_DeviceRule, ...], _DISTINCT] = Field(
        (), description="Devices that the container may open, like 'c 188:* rmw'."
    )
    cdi_devices: Annotated[tuple[CdiName, ...], _DISTINCT] = Field(
        (), description="Devices by their CDI names, like vendor.com/class=name."
    )
    post_start: tuple[HookEntry, ...] = Field((), description="Commands to run after each start.")
    pre_stop: tuple[HookEntry, ...] = Field((), description="Commands to run before each stop.")

    @field_validator("dns")
    @classmethod
    def _check_dns_server_count(
        cls, servers: tuple[str, ...], info: ValidationInfo
    ) -> tuple[str, ...]:
        if len(servers) > _MAX_DNS_SERVERS and info.data.get("network_mode") == "bridge":
            raise ValueError(
                "Docker asks three servers at most, and one must answer for the services' names; "
                f"list at most {_MAX_DNS_SERVERS}"
            )
        return servers

    @field_validator("dns_opt")
    @classmethod
    def _refuse_ndots(cls, options: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        has_ndots = any(option.startswith("ndots") for option in options)
        if has_ndots and info.data.get("network_mode") == "bridge":
            raise ValueError("with ndots, services are not found by their short names; remove it")
        return options

    @field_validator("mac_address")
    @classmethod
    def _check_mac_address_network(cls, address: str, info: ValidationInfo) -> str:
        if address and (mode := info.data.get("network_mode", "bridge")) != "bridge":
            raise ValueError(f"cannot be set with network_mode: {mode}; remove one of them")
        return address

    @field_validator("uts")
    @classmethod
    def _refuse_uts_with_hostname(cls, mode: str, info: ValidationInfo) -> str:
        if mode and info.data.get("hostname"):
            raise ValueError("gives the container its host's name; remove this or `hostname`")
        return mode

    @field_validator("cpu_period", "cpu_quota")
    @classmethod
    def _refuse_second_cpu_limit(cls, value: int, info: ValidationInfo) -> int:
        if value > 0 and (limits := info.data.get("limits")) and limits.cpu:
            raise ValueError("is a second limit on CPU; remove this or the limit in cores")
        return value

    @field_validator("memswap_limit")
    @classmethod
    def _check_swap_covers_memory(cls, total: int, info: ValidationInfo) -> int:
        limits = info.data.get("limits")
        if total > 0 and not (limits and 0 < limits.memory <= total):
            raise ValueError(
                "counts memory and swap together; give a memory limit no larger than this"
            )
        return total

    def to_task(self) -> Task:
        task = super().to_task()
        if not (written := self.model_fields_set.intersection(OPTION_KEYS)):
            return task
        keys = {key: _to_builtins(getattr(self, key)) for key in written}
        return replace(task, container=msgspec.convert(keys, ContainerOptions))


def _to_builtins(value: Any) -> object:
    """Converts entries to dicts and lists. Their keys are the same as the model's field names."""
    if isinstance(value, Entry):
        return {key: _to_builtins(getattr(value, key)) for key in value.model_fields_set}
    return [_to_builtins(item) for item in value] if isinstance(value, tuple) else value
