import pytest

from serviced_sched.agent.stats.sampler import Sampler
from serviced_sched.model.samples import HostSamples, Sample
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef
from tests.support.fake_runtime import FakeRuntime

TASK = Task(image="busy")


class Host(FakeRuntime):
    def __init__(self):
        self.now, self.cost, self.rounds = 0.0, 0.0, 0
        super().__init__(lambda: self.now)
        self.behave("busy", cpu=0.5, memory=100)
        self.prepare(TASK)
        self.autoscaled, self.readings = set(), 0
        self.sampler = Sampler(
            self._up, lambda: self.now, spent=lambda: 0.0, sampled_often=lambda: self.autoscaled
        )

    def _up(self):
        return {self: [each for each in self.observe() if each.state != "exited"]}

    def measure(self, copies):
        self.rounds += 1
        self.readings += len(copies)
        return {ref: r._replace(cost=self.cost) for ref, r in super().measure(copies).items()}

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.sampler.step()
        return self.sampler.report().samples


def ref(serial):
    return CopyRef("shop.web", serial, serial)


def test_a_new_run_soon_has_both_figures_and_never_a_false_one():
    host = Host()
    host.run(7)
    host.start(ref(1), TASK)
    assert host.run(1) == {1: Sample(None, 100)}
    assert host.run(1) == {1: Sample(0.5, 100)}

    host.run(60)
    host.crash(ref(1))
    host.start(ref(1), TASK)
    assert host.run(1) == {1: Sample(None, 100)}
    assert host.run(1) == {1: Sample(0.5, 100)}

    host.pause(ref(1))
    assert host.run(10) == {1: Sample(0.0, 100)}
    host.crash(ref(1))
    assert host.run(5) == {}


@pytest.mark.parametrize(
    ("containers", "cost", "interval"),
    [(100, 0.0, 5), (10, 0.006, 5), (100, 0.006, 50), (200, 0.006, 50), (100, 1.0, 120)],
)
def test_expensive_readings_are_taken_less_often(containers, cost, interval):
    host = Host()
    host.cost = cost
    for serial in range(containers):
        host.start(ref(serial), TASK)
    host.run(2)
    host.rounds = 0
    host.run(240)
    assert host.rounds == pytest.approx(240 / interval, abs=1)
    assert host.sampler.report().interval == pytest.approx(interval)


def test_instances_that_keep_starting_do_not_break_the_budget():
    host = Host()
    host.cost = 0.006
    for serial in range(200):
        host.start(ref(serial), TASK)
        if serial >= 100:
            host.remove(ref(serial - 100))
            host.run(1)
    assert host.rounds == 2


@pytest.mark.parametrize(("cost", "readings"), [(0.01, 100 + 2 * 17), (0.0, 100 * 17)])
def test_autoscaled_instances_are_sampled_every_five_seconds_whatever_that_costs(cost, readings):
    host = Host()
    host.cost, host.autoscaled = cost, {0, 1}
    for serial in range(100):
        host.start(ref(serial), TASK)
    host.run(100)
    host.pause(ref(1))
    host.run(10)
    host.readings = 0
    for _ in range(85):
        host.run(1)
        report = host.sampler.report()
        known = HostSamples(report.samples, host.now - report.age, extra=report.extra)
        for serial, cores in ((0, 0.5), (1, 0.0)):
            sample, taken = known.shortest(serial)
            assert (sample.cpu, 0 <= host.now - taken < 5) == (cores, True)
    assert host.readings == readings
    host.autoscaled = set()
    host.run(1)
    assert host.sampler.report().extra is None
