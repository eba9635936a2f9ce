"""Published ports, in Compose's short and long forms."""

from collections.abc import Iterable
from ipaddress import ip_address
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import Text, json_type, one_of, parse_whole, scalar
from serviced_sched.model.task import Port, Protocol

MAX_PORTS = 200


def _parse_range(text: str) -> range:
    first, dash, last = text.partition("-")
    try:
        start = parse_whole(first, 1, 65535)
        return range(start, (parse_whole(last, start, 65535) if dash else start) + 1)
    except ValueError:
        raise ValueError(
            f"{quote(text)} is not a port from 1 to 65535, or a range like 8000-8010"
        ) from None


def _parse_published_range(text: str) -> range | None:
    return None if text.strip() in ("", "0") else _parse_range(text)


def _parse_host_ip(text: str) -> str:
    address = text.removeprefix("[").removesuffix("]")
    if address:
        try:
            ip_address(address)
        except ValueError:
            raise ValueError(
                f"{quote(text)} is not an IP address; write the port like 127.0.0.1:8080:80"
            ) from None
    return address


_Mode = Literal["host", "ingress"]
_PORT_SCHEMA = json_type("integer", "string")


class PortEntry(Entry):
    """A published port. Write `80`, `8080:80`, `127.0.0.1:8080:80/udp`, or these keys."""

    has_short_form: ClassVar[bool] = True

    target: Annotated[range, scalar(_parse_range), _PORT_SCHEMA] = Field(
        description="The container's port, or a range."
    )
    published: Annotated[range | None, scalar(_parse_published_range), _PORT_SCHEMA] = Field(
        None, description="The host's port, or a range. Absent or 0: any free one."
    )
    protocol: Annotated[Protocol, one_of(Protocol)] = "tcp"
    host_ip: Annotated[str, scalar(_parse_host_ip), json_type("string")] = Field(
        "", description="The host address to listen on."
    )
    mode: Annotated[_Mode, one_of(_Mode)] = Field(
        "host",
        description="`host` publishes it on the instance's host, and `ingress` on every host.",
    )
    name: Text = Field("", description="A description. It has no effect.")
    app_protocol: Text = Field("", description="A description. It has no effect.")

    @classmethod
    def long_form(cls, text: str) -> object:
        ports, slash, protocol = text.partition("/")
        keys = zip(("target", "published", "host_ip"), reversed(ports.rsplit(":", 2)), strict=False)
        return dict(keys, protocol=protocol if slash else None)

    @model_validator(mode="after")
    def _check_range_lengths(self) -> Self:
        if self.published and len(self.published) != len(self.target):
            raise ValueError("the two ranges must be equally long, like 8000-8002:80-82")
        return self

    @model_validator(mode="after")
    def _check_ingress(self) -> Self:
        if self.mode == "ingress" and not self.published:
            raise ValueError("an ingress port has one number on every host; give it as `published`")
        if self.mode == "ingress" and self.host_ip:
            raise ValueError("an ingress port answers on every host; remove `host_ip` or `mode`")
        return self

    def to_ports(self) -> list[Port]:
        rest = self.protocol, self.host_ip, self.mode == "ingress"
        return [
            Port(target, self.published[n] if self.published else None, *rest)
            for n, target in enumerate(self.target)
        ]


def expand_ports(entries: Iterable[PortEntry]) -> tuple[Port, ...]:
    return tuple(port for entry in entries for port in entry.to_ports())


def publish_on_host_network(entries: tuple[PortEntry, ...]) -> tuple[PortEntry, ...]:
    """Publishes each port under its own number, since the program listens directly on the host."""
    for entry in entries:
        if entry.host_ip or entry.published not in (None, entry.target):
            port = entry.target[0]
            raise ValueError(
                f"with network_mode: host, port {port} cannot have another number or an address; "
                f"write it as {port}, or remove network_mode"
            )
    return check_ports(tuple(e.model_copy(update={"published": e.target}) for e in entries))


def check_ports(entries: tuple[PortEntry, ...]) -> tuple[PortEntry, ...]:
    if (total := sum(len(entry.target) for entry in entries)) > MAX_PORTS:
        raise ValueError(
            f"{total} ports are too many; publish at most {MAX_PORTS}, "
            "or leave the range out and use network_mode: host"
        )
    addresses: dict[str, list[str]] = {}
    for port in filter(lambda port: port.published, expand_ports(entries)):
        others = addresses.setdefault(name := f"{port.published}/{port.protocol}", [])
        if any(_addresses_overlap(port.host_ip, other) for other in others):
            raise ValueError(
                f"host port {name} is published twice; keep one, or give each its own address"
            )
        others.append(port.host_ip)
    return entries


def _addresses_overlap(one: str, other: str) -> bool:
    """An empty address means every address. 0.0.0.0 and :: mean every one of their IP version."""
    if not (one and other):
        return True
    a, b = ip_address(one), ip_address(other)
    return a.version == b.version and (a == b or a.is_unspecified or b.is_unspecified)
