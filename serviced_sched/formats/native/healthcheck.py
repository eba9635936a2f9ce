"""Health checks: a command as in Compose, an HTTP request or a TCP connection."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import Field, PlainValidator, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    COMMAND_SCHEMA,
    Duration,
    Flag,
    PortNumber,
    as_command,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.supervision import ImageCheck
from serviced_sched.model.task import HealthCheck, HttpCheck

_DEFAULT = HealthCheck()


def _test(value: object) -> tuple[str, ...]:
    """A program and its arguments; empty for Compose's NONE."""
    match as_command(value):
        case ("NONE", *_):
            return ()
        case str(script) | ("CMD-SHELL", script) if script.strip():
            return "/bin/sh", "-c", script
        case ("CMD-SHELL", *_):
            raise ValueError("CMD-SHELL takes one string, like [CMD-SHELL, 'test -e /ready']")
        case ("CMD", *words) | (*words,) if words and words != ["CMD"]:
            return tuple(words)
    raise ValueError("is empty; give a command, like [CMD, pg_isready]")


def _request_path(text: str) -> str:
    if not re.fullmatch(r"/[^\x00-\x20\x7f]*", text):
        raise ValueError(f"{quoted(text)} must start with / and hold no spaces, like /healthz")
    return text


class HttpEntry(Entry):
    """An HTTP GET: a port, or these keys."""

    has_short_form: ClassVar[bool] = True

    port: PortNumber = Field(description="The container's port.")
    path: Annotated[str, scalar(_request_path), typed("string")] = "/"

    @classmethod
    def long_form(cls, text: str) -> object:
        if "/" in text:
            raise ValueError(f"{quoted(text)} is not a port; write {{port: 80, path: /healthz}}")
        return {"port": text}


class HealthEntry(Entry):
    """How to tell that an instance works. With no `test`, `http` or `tcp`, the image says how."""

    test: Annotated[tuple[str, ...] | None, PlainValidator(_test), COMMAND_SCHEMA] = Field(
        None, description="A command that exits with 0."
    )
    http: HttpEntry | None = None
    tcp: PortNumber | None = Field(None, description="A container port that takes connections.")
    interval: Duration = Field(_DEFAULT.interval, description="The time between checks.")
    timeout: Duration = Field(_DEFAULT.timeout, description="How long one check may take.")
    retries: Annotated[int, whole()] = Field(
        _DEFAULT.retries, description="How many failures in a row make it unhealthy."
    )
    start_period: Duration = Field(
        _DEFAULT.start_period, description="How long after a start failures do not count."
    )
    start_interval: Duration = Field(
        _DEFAULT.start_interval, description="The time between checks until the first pass."
    )
    disable: Flag = Field(False, description="Run no check.")

    @model_validator(mode="after")
    def _has_one_probe(self) -> Self:
        if self._probes > 1 and not self.disable:
            raise ValueError("give exactly one of `test`, `http` and `tcp`")
        return self

    @property
    def _probes(self) -> int:
        return sum(probe is not None for probe in (self.test, self.http, self.tcp))

    def image_check(self) -> ImageCheck | None:
        if self.disable or self._probes:
            return None
        timings = self.model_fields_set.intersection(ImageCheck.__struct_fields__)
        return ImageCheck(**{name: getattr(self, name) for name in timings})

    def check(self) -> HealthCheck | None:
        if self.disable or self.test == () or not self._probes:
            return None
        return HealthCheck(
            test=self.test or (),
            http=HttpCheck(self.http.port, self.http.path) if self.http else None,
            tcp=self.tcp,
            # Zero is the default, as in Docker.
            interval=self.interval or _DEFAULT.interval,
            timeout=self.timeout or _DEFAULT.timeout,
            retries=self.retries or _DEFAULT.retries,
            start_period=self.start_period,
            start_interval=self.start_interval,
        )
