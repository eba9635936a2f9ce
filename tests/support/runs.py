"""Shortcuts for the tests of runs, on the virtual cluster."""

from serviced_sched.model.names import is_run_key
from serviced_sched.operations import runs
from serviced_sched.operations.listings.query import ListRequest, Selection
from serviced_sched.store.restore import restore


def show_run(sim, key):
    return sim.operator.run(runs.show_run, runs.RunRequest(key))


def list_runs(sim, *names):
    """Returns the rows, oldest first."""
    return sim.operator.run(runs.list_runs, ListRequest(Selection(names)))[::-1]


def roll_store_back(sim, backup):
    restore(sim.store, backup, replace=True)
    sim.change_leader()
    for name in list(sim.workers):  # A restore signs agents out, and simulated ones do not notice.
        sim.start_agent(name)
    sim.run(3)
    sim.operator.release_brake()


def task_starts(sim):
    """Returns the time, the run's key, the index and the host of each container of any run."""
    return sorted(
        (at, ref.service, ref.slot, host)
        for host, runtime in sim.runtimes.items()
        for at, ref in runtime.starts
        if is_run_key(ref.service)
    )
