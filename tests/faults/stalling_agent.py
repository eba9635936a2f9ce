"""An agent that freezes between deciding and writing, an instant that no signal could be aimed at.

    python stalling_agent.py COPIES REPORT agent ...

It freezes once, just before it would assign its COPIES-th copy. Woken, it does the worst that it
could: it waits for a new session, and sends that very write. REPORT then says what came of it.
"""

import runpy
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.store import layout
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Put, StoreUnavailable


def stalling(commit, assignments, report):
    assigned = set()

    def commit_late(term, operations):
        for each in operations:
            if isinstance(each, Put) and each.key.startswith(f"{layout.ASSIGNMENTS}/"):
                assigned.update(
                    assignment.id
                    for assignment in layout.decode(each.data, HostAssignments).assignments
                )
        if len(assigned) < assignments or report.exists():
            return commit(term, operations)
        signal.raise_signal(signal.SIGSTOP)
        try:
            while True:
                with suppress(StoreUnavailable):
                    commit(term, operations)
                    return report.write_text("written")
                time.sleep(0.1)
        except Exception as error:
            report.write_text(type(error).__name__)
            raise

    return commit_late


if __name__ == "__main__":
    Term.commit = stalling(Term.commit, int(sys.argv.pop(1)), Path(sys.argv.pop(1)))
    runpy.run_module("serviced_sched", run_name="__main__")
