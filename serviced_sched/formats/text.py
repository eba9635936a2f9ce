"""A file's text, within what the command may still read."""

import sys
from glob import glob
from pathlib import Path

from serviced_sched.formats.bounds import check_text, read_file, read_stream
from serviced_sched.model.errors import BadInput, Problem, did_you_mean
from serviced_sched.model.limits import Allowance

STANDARD_INPUT = Path("-")


def name_of(path: Path) -> str:
    return "<stdin>" if path == STANDARD_INPUT else str(path)


def text_of(path: Path, allowance: Allowance) -> str:
    name = name_of(path)
    try:
        text = _bytes(path, allowance).decode("utf-8-sig")
    except OSError as error:
        problem = f"cannot be read: {error.strerror}{_nearest(path) or '; check the path'}"
        raise BadInput(Problem(problem, name)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(Problem("is not UTF-8 text; save it as UTF-8", f"{name}:{line}")) from None
    check_text(text, name, allowance)
    return text


def _bytes(path: Path, allowance: Allowance) -> bytearray:
    if path == STANDARD_INPUT:
        return read_stream(sys.stdin.buffer, name_of(path), allowance)
    return read_file(path, allowance)


def _nearest(path: Path) -> str:
    """Judged without the suffix, which makes any two short names look alike."""
    others = glob("*", root_dir=path.parent)  # noqa: PTH207 (never raises)
    alike = [other for other in others if did_you_mean(path.stem, [Path(other).stem])]
    return "" if path.name in others else did_you_mean(path.name, alike)
