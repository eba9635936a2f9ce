"""Health checks: a command as in Compose, an HTTP request or a TCP connection."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import Field, PlainValidator, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import (
    COMMAND_SCHEMA,
    Duration,
    Flag,
    PortNumber,
    as_command,
    json_type,
    scalar,
    whole_number,
)
from serviced_sched.model.supervision import ImageCheck
from serviced_sched.model.task import HealthCheck, HttpCheck

_DEFAULT = HealthCheck()


def _parse_test(value: object) -> tuple[str, ...]:
    """Returns the program and its arguments, or () for Compose's NONE."""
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


def _parse_request_path(text: str) -> str:
    if not re.fullmatch(r"/[^\x00-\x20\x7f]*", text):
        raise ValueError(f"{quote(text)} must start with / and hold no spaces, like /healthz")
    return text


class HttpEntry(Entry):
    """A health check by HTTP GET. Give a port, or these keys."""

    has_short_form: ClassVar[bool] = True

    port: PortNumber = Field(description="The container's port.")
    path: Annotated[str, scalar(_parse_request_path), json_type("string")] = "/"

    @classmethod
    def long_form(cls, text: str) -> object:
        if "/" in text:
            raise ValueError(f"{quote(text)} is not a port; write {{port: 80, path: /healthz}}")
        return {"port": text}


class HealthEntry(Entry):
    """How to check that an instance is healthy.

    Without `test`, `http` or `tcp`, the image's own health check is used.
    """

    test: Annotated[tuple[str, ...] | None, PlainValidator(_parse_test), COMMAND_SCHEMA] = Field(
        None, description="A command that exits with 0 if the instance is healthy."
    )
    http: HttpEntry | None = None
    tcp: PortNumber | None = Field(None, description="A container port that takes connections.")
    interval: Duration = Field(_DEFAULT.interval, description="The time between checks.")
    timeout: Duration = Field(_DEFAULT.timeout, description="How long one check may take.")
    retries: Annotated[int, whole_number()] = Field(
        _DEFAULT.retries, description="How many failures in a row make the instance unhealthy."
    )
    start_period: Duration = Field(
        _DEFAULT.start_period, description="How long after a start failures do not count."
    )
    start_interval: Duration = Field(
        _DEFAULT.start_interval, description="The time between checks until the first pass."
    )
    disable: Flag = Field(False, description="Run no check.")

    @model_validator(mode="after")
    def _check_one_probe(self) -> Self:
        if self._probe_count > 1 and not self.disable:
            raise ValueError("give exactly one of `test`, `http` and `tcp`")
        return self

    @property
    def _probe_count(self) -> int:
        return sum(probe is not None for probe in (self.test, self.http, self.tcp))

    def to_image_check(self) -> ImageCheck | None:
        """Returns the timings for the image's own check, or None if that check is not used."""
        if self.disable or self._probe_count:
            return None
        timings = self.model_fields_set.intersection(ImageCheck.__struct_fields__)
        return ImageCheck(**{name: getattr(self, name) for name in timings})

    def to_health_check(self) -> HealthCheck | None:
        if self.disable or self.test == () or not self._probe_count:
            return None
        return HealthCheck(
            test=self.test or (),
            http=HttpCheck(self.http.port, self.http.path) if self.http else None,
            tcp=self.tcp,
            # Zero selects the default, as in Docker.
            interval=self.interval or _DEFAULT.interval,
            timeout=self.timeout or _DEFAULT.timeout,
            retries=self.retries or _DEFAULT.retries,
            start_period=self.start_period,
            start_interval=self.start_interval,
        )
