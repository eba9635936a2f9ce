"""Reads the table of metrics in the manual."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/monitoring.md"


def documented_metrics(*, after_bootstrap=True):
    """Returns their names. Some exist only in a cluster that was set up with `bootstrap`."""
    rows = re.findall(r"^\| (`[a-z].*?) \|.*?\| (.*?) \|", PAGE.read_text(), re.MULTILINE)
    cells = (names for names, source in rows if after_bootstrap or "bootstrap" not in source)
    return set(re.findall(r"\w+", " ".join(cells)))
