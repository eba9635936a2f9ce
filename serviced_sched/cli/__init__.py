"""The command line."""

import atexit
import gc
import sys

# httpx loads its own command line wherever Click, Rich and Pygments are installed, which costs
# more than the rest of it. It does without if the import fails, as None here makes it.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

# Collecting garbage in a process that is about to end is a tenth of a short command's time.
atexit.register(gc.freeze)
