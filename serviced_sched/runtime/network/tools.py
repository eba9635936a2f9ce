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


def why_unsupported() -> str:
    """Returns why this process cannot set up the network, or "" if no obstacle is known."""
    if os.geteuid():
        return "the cluster network needs root; run the agent as root"
    return missing_tools()


def missing_tools(*, needs_wireguard: bool = False) -> str:
    """Returns advice on what to install, or "" if nothing is missing."""
    missing = _missing_programs(needs_wireguard)
    return _install_advice(*missing) if missing else ""


def missing_packages(*, needs_wireguard: bool) -> list[str]:
    return list(dict.fromkeys(_PACKAGES[name] for name in _missing_programs(needs_wireguard)))


def _missing_programs(needs_wireguard: bool) -> list[str]:
    """Only an attempt to create a device shows for certain whether the kernel has WireGuard."""
    optional = "" if needs_wireguard and not _has_wireguard_module() else "wireguard-go"
    return [name for name in _PACKAGES if name != optional and not find_tool(name)]


def _has_wireguard_module() -> bool:
    with suppress(OSError):
        if "/wireguard.ko" in Path("/lib/modules", os.uname().release, "modules.dep").read_text():
            return True
    return Path("/sys/module/wireguard").exists()


def find_tool(program: str) -> str | None:
    return shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *_SYSTEM_FOLDERS]))


def run_tool(program: str, *arguments: str, script: str = "") -> str:
    """Runs a tool, and returns its output. Raises RuntimeFailure."""
    if not (path := find_tool(program)):
        raise RuntimeFailure(_install_advice(program))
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


def run_json(program: str, *arguments: str) -> Any:
    """Runs a tool with `-j`, and returns its parsed JSON output."""
    return json.loads(run_tool(program, "-j", *arguments) or "[]")


def run_batch(program: str, commands: list[str]) -> None:
    """Runs many `ip` or `bridge` commands at once. One that fails does not stop the later ones."""
    if commands:
        run_tool(program, "-force", "-batch", "-", script="\n".join(commands) + "\n")


def _install_advice(*programs: str) -> str:
    packages = dict.fromkeys(_PACKAGES.get(name, name) for name in programs)
    return (
        f"the cluster network needs {', '.join(programs)}; "
        f"run `apt-get install --no-install-recommends {' '.join(packages)}`"
    )
