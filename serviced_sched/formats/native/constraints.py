"""The keys of a service that narrow where its instances may go."""

from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from serviced_sched.formats.native.container_options import ContainerEntry
from serviced_sched.formats.native.entry import Entry, one_or_more
from serviced_sched.formats.native.expressions import Requirement
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    Flag,
    HostName,
    LabelName,
    Options,
    Text,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.names import check_name
from serviced_sched.model.service import BY_HOST, MAX_INSTANCES, Affinity, Spread

_AtLeastOne = Annotated[int, whole(1, MAX_INSTANCES)]
_AS_NAME = typed("string", "integer")


def _service_reference(text: str, forms: str = "NAME or APP.NAME") -> str:
    try:
        return ".".join(map(check_name, text.split(".", 1)))
    except ValueError:
        raise ValueError(f"{quoted(text)} is not a service; write {forms}") from None


ServiceReference = Annotated[str, scalar(_service_reference), _AS_NAME]


class AffinityEntry(Entry):
    """Other instances to be with or away from: a service's name, or these keys."""

    has_short_form: ClassVar[bool] = True

    service: Annotated[
        str, scalar(partial(_service_reference, forms="NAME, APP.NAME or {tag: NAME}")), _AS_NAME
    ] = Field("", description="NAME within the app, or APP.NAME.")
    tag: HostName = Field("", description="Every service that has this tag, in any app.")
    per: LabelName = Field(BY_HOST, description="What is shared or not: the host, or a label.")
    soft: Flag = Field(False, description="Only a preference.")

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"service": text}

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if bool(self.service) == bool(self.tag):
            raise ValueError("give exactly one of `service` and `tag`")
        return self


def affinities_of(entries: tuple[AffinityEntry, ...]) -> tuple[Affinity, ...]:
    return tuple(dict.fromkeys(Affinity(e.service, e.tag, e.per, e.soft) for e in entries))


class SpreadEntry(Entry):
    """A label over whose values instances are spread: its name, or these keys."""

    has_short_form: ClassVar[bool] = True

    label: LabelName = Field(description="A label of the hosts, or `host`.")
    max_skew: _AtLeastOne | None = Field(
        None, description="By how much two values' counts may differ. Absent: only a preference."
    )

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"label": text}

    def spread(self) -> Spread:
        return Spread(self.label, self.max_skew)


_Affinities = Annotated[tuple[AffinityEntry, ...], one_or_more(AffinityEntry)]


class ConstrainedEntry(ContainerEntry):
    requires: Requirement = Field("", description="What its hosts must meet: zone != c.")
    tags: Annotated[tuple[HostName, ...], one_or_more(HostName)] = Field(
        (), description="Names by which other services' affinities find it."
    )
    affinity: _Affinities = Field((), description="What it runs with.")
    anti_affinity: _Affinities = Field((), description="What it runs away from.")
    allow_unknown: Annotated[tuple[Text, ...], one_or_more(Text)] = Field(
        (), description="Names in its rules that match nothing yet, and are not misspelt."
    )
    max_per_host: _AtLeastOne | None = Field(None, description="The most instances on one host.")
    spread: Annotated[tuple[SpreadEntry, ...], one_or_more(SpreadEntry)] = Field(
        (), description="Labels to spread over, the outermost first."
    )
    burst: Flag = Field(False, description="It may use burst hosts when no other has room.")
    gang: Flag = Field(False, description="Place all its new instances, or none.")
    strategy_options: Options = Field(default_factory=dict, description="For its strategy.")

    @field_validator("spread")
    @classmethod
    def _each_label_once(cls, entries: tuple[SpreadEntry, ...]) -> tuple[SpreadEntry, ...]:
        seen: set[str] = set()
        for entry in entries:
            if entry.label in seen:
                raise ValueError(f"{quoted(entry.label)} is given twice; keep one")
            seen.add(entry.label)
        return entries
