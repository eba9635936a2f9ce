"""Shortcuts for the tests of runs, on the virtual cluster."""

from serviced_sched.model.names import is_run_key
from serviced_sched.operations import runs
from serviced_sched.operations.listings.query import ListRequest, Selection


def show_run(sim, key):
    return sim.operator.run(runs.show_run, runs.RunRequest(key))


def list_runs(sim, *names):
    """Returns the rows, oldest first."""
    return sim.operator.run(runs.list_runs, ListRequest(Selection(names)))[::-1]


def task_starts(sim):
    """Returns the time, the run's key, the index and the host of each container of any run."""
    return sorted(
        (at, ref.service, ref.slot, host)
        for host, runtime in sim.runtimes.items()
        for at, ref in runtime.starts
        if is_run_key(ref.service)
    )
