"""Records the public surface as text files, so that `diff -r` can compare two source trees.

python -m tests.surface OUTDIR [PART...]
"""

import argparse
import logging
import os
import sys
import time
from pathlib import Path

from tests.surface.commands import help_pages, offline_commands
from tests.surface.live import api_answers, stored_records
from tests.surface.plans import plans

# Each function yields the name and the text of each of its files.
PARTS = {
    "api": api_answers,
    "help": help_pages,
    "cli": offline_commands,
    "store": stored_records,
    "plan": plans,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("outdir", type=Path)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    outdir = arguments.outdir.resolve()
    _fix_environment()
    for part in arguments.parts or PARTS:
        began = time.process_time()
        (outdir / part).mkdir(parents=True, exist_ok=True)
        for name, text in PARTS[part]():
            (outdir / part / f"{name}.txt").write_text(text, encoding="utf-8")
        print(f"{part}: {time.process_time() - began:.1f} s of CPU", file=sys.stderr)


def _fix_environment():
    """Compose files read variables, and tables depend on the time zone and the terminal."""
    os.chdir(Path(__file__).parents[2])
    os.environ.clear()
    os.environ.update(TZ="UTC", COLUMNS="100", HOME="/home/operator")
    time.tzset()
    logging.disable(logging.ERROR)  # the scenario causes failures on purpose


if __name__ == "__main__":
    main()
