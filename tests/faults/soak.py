"""Runs random faults and commands, and then checks the result: `python -m tests.faults.soak`.

It needs root. After the given minutes it waits for the cluster to settle and for the leader to
sweep, which takes up to six more. The seed fixes the choices, but not how they interleave.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from random import Random

import pytest

from tests.faults import leaks
from tests.faults.nemesis import (
    DRAINED,
    GRACE,
    NEVER_KILLED,
    Nemesis,
    disturbances,
    forbidden_overlaps,
)
from tests.faults.rig import eventually, open_rig, wait_out
from tests.faults.writer import Writer
from tests.support.waiting import until

_SAMPLE_INTERVAL = 5
_WRITE_INTERVAL = 4  # seconds between applies through each agent
_KEPT_APPS = 60  # an apply must live through some faults before it is audited
_SWEPT_WITHIN = 330


class Soak:
    def __init__(self, rig, seed):
        rig.start_hosts("abc", "de")
        rig.set_grace(GRACE)
        self._rig, self._seed, self._stopping = rig, seed, threading.Event()
        self._history = rig.new_app()
        self._nemesis = Nemesis(rig, self._history.app, self._stopping)
        self._writer = Writer(rig, _WRITE_INTERVAL)
        self._began, self.samples = time.monotonic(), []

    def run(self, minutes):
        """Runs the soak test, and returns the problems that it found."""
        self._converge("first")
        folders = self._rig.ensemble.folder_sizes(self._rig.root)
        self._sample()
        self._run_faults(minutes)
        self._rig.await_recovery()
        self._sample()
        self._writer.audit()
        services = self._converge("last")
        runs, nemesis = self._history.runs(), self._nemesis
        problems = [
            *forbidden_overlaps(runs, nemesis.troubles),
            *disturbances(runs, nemesis.troubles, nemesis.drains),
            *leaks.process_leaks(self.samples, NEVER_KILLED),
        ]
        wait_out(2 * GRACE)
        problems += self._left_after_sweep(folders, services)
        problems += leaks.watch_leaks(self._sample())
        problems += [f"{run} moved at rest" for run in {*self._history.runs()} - {*runs}]
        crashed = [agent.name for agent in self._rig.agents if "Traceback" in agent.new_log()]
        return problems + [f"a traceback is in the log of {name}" for name in crashed]

    def stats(self):
        nemesis, writer = self._nemesis, self._writer
        faults = Counter(f"{trouble.role}: {trouble.kind}" for trouble in nemesis.troubles)
        return {
            "faults": dict(sorted(faults.items())),
            "applies": {
                "acknowledged": len(writer.acknowledged),
                "unanswered": len(writer.unanswered),
            },
            "commands": dict(nemesis.commands),
            "container starts": dict(Counter(run.service for run in self._history.runs())),
        }

    def record(self):
        nemesis = self._nemesis
        return {"samples": self.samples, "troubles": nemesis.troubles, "runs": self._history.runs()}

    def _run_faults(self, minutes):
        nemesis, deadline = self._nemesis, time.monotonic() + 60 * minutes
        steps = nemesis.harm_an_agent, nemesis.harm_zookeeper, nemesis.give_a_command, self._audit
        with self._writer, ThreadPoolExecutor(len(steps)) as threads:
            try:
                loops = [threads.submit(self._repeat, step) for step in steps]
                while time.monotonic() < deadline and not any(loop.done() for loop in loops):
                    time.sleep(_SAMPLE_INTERVAL)
                    self._sample()
            finally:
                self._stopping.set()
        for loop in loops:
            loop.result()

    def _repeat(self, step):
        random = Random(f"{self._seed} {step.__name__}")
        while not self._stopping.is_set():
            step(random)

    def _audit(self, _):
        self._writer.audit(skip_latest=_KEPT_APPS)
        self._stopping.wait(10)

    def _sample(self):
        self.samples.append(leaks.take_sample(self._rig, time.monotonic() - self._began))
        return self.samples[-1]

    def _converge(self, version):
        """Waits until each slot runs one container of this version.

        Returns the number of services.
        """
        rig, app, wanted = self._rig, self._history.app, self._nemesis.definitions(version, 3)
        rig.ask(lambda client: client.uncordon(DRAINED))
        rig.ask(lambda client: client.apply(wanted))
        rig.ask(lambda client: client.command("start", app=app))
        counts = {service["name"]: service["instances"] for service in wanted["services"]}

        def has_converged():
            assert all(row["settled"] for row in rig.client.services(app=app)), "not settled"
            assert not (jobs := [job for job in rig.client.jobs() if not job["ended"]]), jobs
            found = rig.docker.containers(app)
            # Indexes may have gaps, since scaling down removes a lost host's instances first.
            assert len({(c.service, c.index) for c in found}) == len(found), found
            assert Counter(c.service for c in found) == counts, found
            return all(container.state == "running" for container in found)

        eventually(has_converged, "the cluster to converge")
        for container in rig.docker.running(app, "web"):
            assert rig.docker.execute(container, "echo $VERSION").strip() == version
        return len(wanted["services"])

    def _left_after_sweep(self, before, services):
        def leftovers():
            return leaks.znode_leaks(
                before, self._rig.ensemble.folder_sizes(self._rig.root), services
            )

        with suppress(AssertionError):
            until(
                lambda: not leftovers() or time.sleep(_SAMPLE_INTERVAL), _SWEPT_WITHIN - 2 * GRACE
            )
        return leftovers()


def _run(folder, minutes, seed):
    with open_rig(folder) as rig:
        soak = Soak(rig, seed)
        try:
            problems = soak.run(minutes)
        except AssertionError as error:
            problems = [str(error)]
        finally:
            (folder / "record.json").write_text(json.dumps(soak.record()))
            for agent in rig.agents:
                agent.new_log()  # it is in the folder, and need not be printed
        # Show the samples from before the faults, from their end, and from the cluster at rest.
        shown = [*soak.samples[:1], *soak.samples[-2:]]
        samples = [s._asdict() | {"agents": _named(s.agents)} for s in shown]
        return soak.stats() | {"samples": samples, "problems": problems}


def _named(usages):
    return {name: usage._asdict() for name, usage in usages.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of faults; default: 20")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Logs and samples go to {folder}", file=sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            report = _run(folder, options.minutes, options.seed)
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        parser.exit(3, f"{missing}\n")
    print(json.dumps(report, indent=2))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
