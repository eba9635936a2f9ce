"""What workers measure of their instances. It travels between agents, and is never stored."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from serviced_sched.model.units import MAX_BYTES, MAX_CORES

SAMPLE_INTERVAL = 5.0  # the usual number of seconds between two samples
MAX_SAMPLE_INTERVAL = 120.0
READING_INTERVAL = 10.0  # how often the leader reads them, for estimates and for the history of use

_Bytes = Annotated[int, Meta(ge=0, le=MAX_BYTES)]


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """What one instance uses. A figure that is not known is None, and never zero."""

    # The average number of cores since the previous sample, which the first sample of a run lacks.
    cpu: Annotated[float, Meta(ge=0, le=MAX_CORES)] | None = None
    memory: _Bytes | None = None  # its working set
    cache: _Bytes = 0  # the part of that which is cached files

    def __post_init__(self) -> None:
        """Decoding checks other hosts' figures, but those of the leader's own host skip it."""
        if self.cpu is not None and not 0 <= self.cpu <= MAX_CORES:  # NaN fails this too.
            force_setattr(self, "cpu", None)
        if self.memory is not None and not 0 <= self.memory <= MAX_BYTES:
            force_setattr(self, "memory", None)

    @property
    def held(self) -> int:
        """The memory that the kernel cannot take back without killing it, or 0 if not known."""
        return max((self.memory or 0) - self.cache, 0)


class Headroom(Struct, frozen=True, array_like=True, gc=False):
    """How far a host's free memory is from its thresholds."""

    to_minimum: _Bytes  # what it must free to be out of danger
    to_recover: _Bytes  # what it must free to end a shortage
    room: _Bytes  # what instances that are moved to it may use


class ExtraSamples(Struct, frozen=True, array_like=True):
    """Samples of autoscaled instances, from a worker that cannot sample all its instances often."""

    samples: dict[int, Sample]
    # The seconds from the host's other samples to these. It is negative if these are older.
    offset: float


class SampleReport(Struct, frozen=True):
    """A worker's latest samples, as it sends them."""

    samples: dict[int, Sample]  # by the assignment's serial
    age: Annotated[float, Meta(ge=0)]  # the seconds since they were taken
    interval: Annotated[float, Meta(ge=0, le=MAX_SAMPLE_INTERVAL)]  # until the next ones
    headroom: Headroom | None = None  # when they were taken
    extra: ExtraSamples | None = None


class HostSamples(Struct, frozen=True):
    """What an agent knows of one host's use.

    Look up only the serials of that host's own assignments, so no worker can speak for another.
    """

    samples: dict[int, Sample] = {}
    time: float | None = None  # when they were taken, by this agent's clock
    problem: str = ""  # why there are none
    headroom: Headroom | None = None
    extra: ExtraSamples | None = None

    def shortest(self, serial: int) -> tuple[Sample, float | None]:
        """Returns the instance's sample that covers the shortest time, and when it was taken."""
        if self.extra and self.time is not None:
            sample = self.extra.samples.get(serial, Sample())
            if sample.cpu is not None:
                return sample, self.time + self.extra.offset
        return self.samples.get(serial, Sample()), self.time
