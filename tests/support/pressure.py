"""A simulation whose workers measure their hosts, as real agents do."""

from serviced_sched.agent.stats.pressure import PressureMonitor
from serviced_sched.agent.stats.sampler import Sampler
from serviced_sched.model.pressure import Thresholds
from serviced_sched.model.samples import HostSamples
from tests.support.simulation import Simulation


def received(report):
    return HostSamples(report.samples, 0.0, headroom=report.headroom)


class MeasuredSimulation(Simulation):
    """Each host really has the memory that it says it has."""

    def __init__(self, folder, hosts):
        self.samplers = {}
        super().__init__(folder, hosts)
        self.samples_of = lambda name: received(self.samplers[name].report())

    def start_agent(self, name):
        runtime = self.runtimes[name]
        runtime.total_memory = self.hosts[name].memory
        monitor = PressureMonitor(runtime.supplies, self.steady, Thresholds())
        super().start_agent(name, pressure=monitor)
        running = self.workers[name][1].running
        self.samplers[name] = Sampler(running, self.steady, lambda: 0.0, monitor.step)

    def turn(self):
        for name in self.workers:
            self.samplers[name].step()
        super().turn()

    def short_hosts(self):
        return {h.name: list(h.pressure) for h in self.snapshot().hosts.values() if h.pressure}
