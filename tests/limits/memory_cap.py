"""Runs real processes that cannot map more than 2 GiB of memory."""

import sys
from unittest import mock

CAP = 2 * 1024**3
_CAPPED = (
    f"import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP})); "
    "runpy.run_module('serviced_sched', run_name='__main__')"
)
# These libraries reserve address space for each core, which they never touch.
SAME_ON_ANY_MACHINE = {"OPENBLAS_NUM_THREADS": 1, "MALLOC_ARENA_MAX": 2}
ENDLESS = "/dev/zero"


def memory_cap():
    """Returns a context in which every process that a Machine starts has the cap."""
    return mock.patch("tests.support.local.COMMAND", (sys.executable, "-c", _CAPPED))
