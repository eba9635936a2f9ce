"""Judges `recommend` on day-long traces of the jobs of a Google cluster.

Each trace's first 12 hours go through the leader's recorder, the stored form of its history and the
recommender. The proposal is then compared with the other 12 hours. docs/sizing.md says where the
traces are published, and has the figures.
"""

import argparse
import json
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serviced_sched.analysis.recommender import recommend
from serviced_sched.model.host import Pool
from serviced_sched.model.samples import Sample
from serviced_sched.model.service import Service
from serviced_sched.model.units import MILLICORES
from serviced_sched.model.use_history import HOUR
from serviced_sched.planning.use_recorder import UseRecorder
from serviced_sched.store import layout, records

Numbers = NDArray[np.float64]

STEP, STEPS, LEARNED = 300, 288, 144
RESOURCES = ("cpu", "memory")
# A trace holds percentages of a machine. Its size matters only for the rounding of proposals.
MACHINE = np.array((4 * MILLICORES, 16 * 1024**3))
PARTS = ("tuning", "held-out", "all")
BASELINE, PRODUCT = "peak + 15%", "recommend"

_NAME = re.compile(r"vm_([0-9]+)_[0-9]+")  # the job, and the day
_RESAMPLES = 2000


class Trace(NamedTuple):
    job: str
    use: Numbers  # a row for each step, of millicores and bytes

    @property
    def part(self) -> str:
        """A job's days resemble each other, so all of them are in the same part."""
        return PARTS[sha256(self.job.encode()).digest()[0] % 2]


class Figures(NamedTuple):
    """All three are percentages."""

    slack: float  # of all that is reserved, what goes unused
    exceeding: float  # the traces that ever use more than their reservation
    time_over: float  # the steps in which they do


def read_traces(folder: Path) -> list[Trace]:
    traces = []
    for path in sorted(folder.iterdir()):
        if name := _NAME.fullmatch(path.name):
            percents = np.loadtxt(path, ndmin=2)
            if percents.shape != (STEPS, len(RESOURCES)):
                raise ValueError(f"{path} does not have {STEPS} lines of two numbers")
            traces.append(Trace(name[1], percents / 100 * MACHINE))
    if not traces:
        raise ValueError(f"{folder} has no file named like vm_JOB_DAY; unpack GCD_VMs.tar.gz")
    return traces


def propose(use: Numbers) -> tuple[int, int]:
    """Returns the product's proposal for a service of one instance that has used this."""
    recorder = UseRecorder()
    for step, (cpu, memory) in enumerate(use.tolist()):
        recorder.read({0: Sample(cpu / MILLICORES, round(memory))}, step * STEP)
    stored = layout.encode(recorder.history)
    history = layout.decode_checked(records.USE.key("trace.job"), stored, records.USE)
    proposed = recommend(Service("job"), Pool("default"), history, 12 * HOUR).proposed
    assert proposed.cpu
    assert proposed.memory
    return proposed.cpu, proposed.memory


def judge(reserved: Numbers, use: Numbers) -> Figures:
    """Takes one resource: a reservation and a row of later use for each trace."""
    spare = reserved[:, None] - use
    slack = spare.clip(min=0).mean(axis=1).sum() / reserved.sum()
    shares = slack, (spare < 0).any(axis=1).mean(), (spare < 0).mean()
    return Figures(*(100 * float(share) for share in shares))


def share_of_wins(jobs: Sequence[str], ours: Numbers, baseline: Numbers, use: Numbers) -> float:
    """Resamples the jobs, and returns the percentage of samples in which both figures are lower."""
    names, job_of = np.unique(jobs, return_inverse=True)
    chances = np.full(len(names), 1 / len(names))
    weights = np.random.default_rng(0).multinomial(len(names), chances, _RESAMPLES)[:, job_of]

    def figures(reserved: Numbers) -> Numbers:
        spare = reserved[:, None] - use
        slack = weights @ spare.clip(min=0).mean(axis=1) / (weights @ reserved)
        return np.array((slack, weights @ (spare < 0).any(axis=1)))

    return 100 * float((figures(ours) < figures(baseline)).all(axis=0).mean())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the unpacked GCD_VMs")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="while tuning, give only `tuning`"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args(arguments)
    try:
        traces = read_traces(options.folder)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    traces = [trace for trace in traces if {trace.part, "all"} & set(options.parts)]
    use = np.array([trace.use for trace in traces]).reshape(-1, STEPS, len(RESOURCES))
    past, future = use[:, :LEARNED], use[:, LEARNED:]
    methods = {BASELINE: 1.15 * past.max(axis=1), PRODUCT: np.array([*map(propose, past)], float)}
    report = []
    for part in options.parts:
        if not (rows := [n for n, trace in enumerate(traces) if part in (trace.part, "all")]):
            continue
        jobs = [traces[n].job for n in rows]
        print(f"{part}: {len(rows)} traces of {len(set(jobs))} jobs")
        for column, resource in enumerate(RESOURCES):
            for method, reserved in methods.items():
                figures = judge(reserved[rows, column], future[rows, :, column])
                report.append(
                    {"part": part, "resource": resource, "method": method, **figures._asdict()}
                )
                print(
                    f"  {resource:7}{method:11} slack {figures.slack:5.2f}%  exceeding "
                    f"{figures.exceeding:5.2f}%  time over {figures.time_over:5.2f}%"
                )
        ours, baseline = methods[PRODUCT][rows, 1], methods[BASELINE][rows, 1]
        wins = share_of_wins(jobs, ours, baseline, future[rows, :, 1])
        print(f"  both figures for memory are lower in {wins:.0f}% of resamples of the jobs")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
