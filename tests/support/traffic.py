"""Load on a simulated service, and the samples that its hosts would take of it."""

import random
import re
from collections import defaultdict
from itertools import pairwise

from serviced_sched.model.samples import SAMPLE_INTERVAL, HostSamples, Sample


class Traffic:
    """Shares `cores` among the ready instances of `web`. Each host samples at its own moments."""

    def __init__(self, sim, seed=0):
        self.cores, self.memory = 0.0, 0
        self.limit = 1000.0  # the most cores that one instance can use
        self.noise = 0.0  # as a share of each instance's use
        self.startup = 0.0, 0.0  # the cores that a new instance burns, and for how many seconds
        self.alter = lambda host, samples: samples  # lets a test spoil a host's samples
        self._sim, self._random = sim, random.Random(seed)
        self._used, self._then = defaultdict(float), sim.now  # CPU seconds since the last sample
        self._due = {host: sim.now + self._random.uniform(0, 5) for host in sim.hosts}
        self._latest = {host: HostSamples(time=sim.now) for host in sim.hosts}
        sim.invariants.append(self._advance)
        sim.samples_of = lambda host: self.alter(host, self._latest[host])

    def _advance(self):
        now = self._sim.now
        if now == self._then:
            return
        elapsed, self._then, snapshot = now - self._then, now, self._sim.snapshot()
        reports = {
            a: snapshot.report(a) for a in snapshot.assignments() if a.service.endswith("web")
        }
        running = {a: report for a, report in reports.items() if report.phase == "running"}
        ready = sum(report.ready for report in running.values())
        for each, report in running.items():
            cores = self.cores / ready if report.ready else 0
            cores += self.startup[0] if now - report.started_at < self.startup[1] else 0
            self._used[each.id] += min(cores, self.limit) * elapsed
        for host in (host for host, due in self._due.items() if due <= now):
            period, samples = now - self._latest[host].time, {}
            for each in (each for each in running if each.host == host):
                noise = self._random.uniform(1 - self.noise, 1 + self.noise)
                cores = self._used.pop(each.id) / period * noise
                samples[each.serial] = Sample(cores, self.memory // max(ready, 1))
            self._latest[host], self._due[host] = HostSamples(samples, now), now + SAMPLE_INTERVAL


def steps_in(messages):
    """Returns each change of the count that these events' messages report, as (from, to)."""
    found = (re.match(r"from (\d+) to (\d+): ", message) for message in messages)
    return [(int(each[1]), int(each[2])) for each in found if each]


def reversals(steps):
    directions = [new > old for old, new in steps]
    return sum(one != other for one, other in pairwise(directions))
