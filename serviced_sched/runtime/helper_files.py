"""Finds the files of this host that a helper needs: Python, rsync, tar and their libraries."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import serviced_sched
from serviced_sched.runtime.interface import RuntimeFailure

PACKAGE_PARENT = str(Path(serviced_sched.__file__).parents[1])
_PYTHON = os.path.realpath(sys.executable)
_PROGRAMS = ("rsync", "tar")
_LEAST_RSYNC = (3, 2, 3)
_LIBRARY = re.compile(r"(?:=> |^\s)(/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)
_TIMEOUT = 60
_MAIN = "import sys; from serviced_sched.runtime.helper.main import main; main(*sys.argv[1:])"
COMMAND = (_PYTHON, "-S", "-B", "-P", "-c", _MAIN)


class HelperFiles(NamedTuple):
    paths: tuple[str, ...]
    environment: dict[str, str]


def rsync_problem() -> str:
    """Returns why this host's rsync cannot move data, or ""."""
    if sys.platform != "linux":
        return "moving data needs Linux"
    least = ".".join(map(str, _LEAST_RSYNC))
    if not (path := shutil.which("rsync")):
        return f"rsync is not installed; install the package rsync, version {least} or later"
    try:
        features = _describe_rsync(path, Path(path).stat().st_mtime_ns)
    except (OSError, RuntimeFailure) as error:
        return f"rsync does not work ({error}); install the package rsync again"
    version = re.search(r"version v?(\d+)\.(\d+)\.(\d+)", features)
    if not version or tuple(map(int, version.groups())) < _LEAST_RSYNC:
        return f"rsync is too old; install version {least} or later"
    if "no ACLs" in features:
        return f"{path} was built without ACLs; use your distribution's package rsync"
    return ""


def helper_files() -> HelperFiles:
    """Raises RuntimeFailure. A program that the host lacks is left out."""
    if sys.platform != "linux":
        raise RuntimeFailure("access to a volume's files needs Linux")
    programs = {name: path for name in _PROGRAMS if (path := shutil.which(name))}
    environment = _environment() | {f"PROGRAM_{name}": path for name, path in programs.items()}
    versions = tuple((path, Path(path).stat().st_mtime_ns) for path in programs.values())
    paths = _find_paths(versions)
    if not all(map(os.path.exists, paths)):  # The host's packages have been upgraded.
        _find_paths.cache_clear()
        paths = _find_paths(versions)
    return HelperFiles(paths, environment)


def _environment() -> dict[str, str]:
    own = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    home = f"{sys.base_prefix}:{sys.base_exec_prefix}"
    return own | {"PYTHONHOME": home, "PYTHONPATH": PACKAGE_PARENT, "LC_ALL": "C"}


@cache
def _describe_rsync(path: str, _mtime: int) -> str:
    return _output_of(path, "--version")


@cache
def _find_paths(programs: tuple[tuple[str, int], ...]) -> tuple[str, ...]:
    modules = _output_of(*COMMAND, "modules").split("\0")
    binaries = [_PYTHON, *dict(programs), *(path for path in modules if path.endswith(".so"))]
    if not (ldd := shutil.which("ldd")):
        raise RuntimeFailure("ldd is not installed; it comes with the C library's programs")
    # ldd fails for a static program, which needs no library.
    listings = (_output_of(ldd, binary, check=False) for binary in binaries)
    libraries = [path for listing in listings for path in _LIBRARY.findall(listing)]
    paths = {os.path.normpath(p) for p in (*modules, *binaries, *libraries, "/etc/ld.so.cache")}
    return tuple(sorted(filter(os.path.isfile, paths)))


def _output_of(*command: str, check: bool = True) -> str:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=_environment(),
            timeout=_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeFailure(f"cannot run {command[0]}: {error}") from error
    if check and result.returncode:
        last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeFailure(f"{command[0]} failed: {last_line}")
    return os.fsdecode(result.stdout)
