"""The command line."""

import atexit
import gc
import sys

# httpx imports its own command line if Click, Rich and Pygments are installed, and that takes
# longer than importing the rest of httpx. None makes that import fail, which httpx tolerates.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

# This skips the garbage collection at exit, which takes a tenth of a short command's time.
atexit.register(gc.freeze)
