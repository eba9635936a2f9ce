"""What workers measure of their instances. It travels between agents, and is never stored."""

from typing import Annotated

from msgspec import Meta, Struct

from serviced_sched.model.units import MAX_BYTES, MAX_CORES

SAMPLE_INTERVAL = 5.0  # the usual number of seconds between two samples
MAX_SAMPLE_INTERVAL = 120.0


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """What one instance uses. A figure that is not known is None, and never zero."""

    # The average number of cores since the previous sample, which the first sample of a run lacks.
    cpu: Annotated[float, Meta(ge=0, le=MAX_CORES)] | None = None
    memory: Annotated[int, Meta(ge=0, le=MAX_BYTES)] | None = None  # its working set, in bytes


class SampleReport(Struct, frozen=True):
    """A worker's latest samples, as it sends them."""

    samples: dict[int, Sample]  # by the assignment's serial
    age: Annotated[float, Meta(ge=0)]  # the seconds since they were taken
    interval: Annotated[float, Meta(ge=0, le=MAX_SAMPLE_INTERVAL)]  # until the next ones


class HostSamples(Struct, frozen=True):
    """What an agent knows of one host's use.

    Look up only the serials of that host's own assignments, so no worker can speak for another.
    """

    samples: dict[int, Sample] = {}
    time: float | None = None  # when they were taken, by this agent's clock
    problem: str = ""  # why there are none
