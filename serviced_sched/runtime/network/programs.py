"""Runs the system's network tools."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from serviced_sched.runtime.interface import RuntimeFailure

_TIMEOUT = 60
# Each program, with the package that has it in Debian and Ubuntu.
_PACKAGES = {
    "ip": "iproute2",
    "bridge": "iproute2",
    "nft": "nftables",
    "iptables": "iptables",
    "wg": "wireguard-tools",
    "conntrack": "conntrack",
    "nsenter": "util-linux",
    "wireguard-go": "wireguard-go",
}
# An ordinary user's PATH lacks these, and so does root's after `su`.
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")


def why_unable() -> str:
    """Why this process could not set the network up; empty if nothing is known against it."""
    if os.geteuid():
        return "the cluster network needs root; run the agent as root"
    return missing_tools()


def missing_tools(*, needs_wireguard: bool = False) -> str:
    """What to install, if anything. Whether the kernel has WireGuard is certain only by trying."""
    spared = "" if needs_wireguard and not _has_wireguard_module() else "wireguard-go"
    missing = [name for name in _PACKAGES if name != spared and not find(name)]
    return _not_installed(*missing) if missing else ""


def _has_wireguard_module() -> bool:
    with suppress(OSError):
        if "/wireguard.ko" in Path("/lib/modules", os.uname().release, "modules.dep").read_text():
            return True
    return Path("/sys/module/wireguard").exists()


def find(program: str) -> str | None:
    return shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *_SYSTEM_FOLDERS]))


def run(program: str, *arguments: str, script: str = "") -> str:
    """Returns its output. Raises RuntimeFailure."""
    if not (path := find(program)):
        raise RuntimeFailure(_not_installed(program))
    try:
        done = subprocess.run(
            [path, *arguments], input=script, capture_output=True, text=True, timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeFailure(f"could not run {program}: {error}") from error
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0] or f"exit code {done.returncode}"
        raise RuntimeFailure(f"`{' '.join((program, *arguments[:4]))}` failed: {cause}")
    return done.stdout


def listing(program: str, *arguments: str) -> Any:
    """For the tools that print JSON."""
    return json.loads(run(program, "-j", *arguments) or "[]")


def run_batch(program: str, commands: list[str]) -> None:
    """For `ip` and `bridge`. A command that fails does not stop the later ones."""
    if commands:
        run(program, "-force", "-batch", "-", script="\n".join(commands) + "\n")


def _not_installed(*programs: str) -> str:
    packages = dict.fromkeys(_PACKAGES.get(name, name) for name in programs)
    return (
        f"the cluster network needs {', '.join(programs)}; "
        f"run `apt-get install --no-install-recommends {' '.join(packages)}`"
    )
