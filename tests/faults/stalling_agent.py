"""An agent that freezes between deciding and writing, which is too brief a moment for a signal.

    python stalling_agent.py COUNT REPORT agent ...

It freezes once, just before it would write assignment number COUNT. When it is resumed it does the
worst thing possible: it waits for a new session, and sends that same write. It then records the
result in the file REPORT.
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


def stall_before_commit(commit, count, report):
    assigned = set()

    def commit_late(term, operations):
        for each in operations:
            if isinstance(each, Put) and each.key.startswith(f"{layout.ASSIGNMENTS}/"):
                assigned.update(
                    assignment.id
                    for assignment in layout.decode(each.data, HostAssignments).assignments
                )
        if len(assigned) < count or report.exists():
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
    Term.commit = stall_before_commit(Term.commit, int(sys.argv.pop(1)), Path(sys.argv.pop(1)))
    runpy.run_module("serviced_sched", run_name="__main__")
