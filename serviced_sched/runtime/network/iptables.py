"""The three iptables rules that let through what our nftables table has allowed.

A packet must pass every table. Docker sets the FORWARD policy to DROP and separates its bridges,
and an `accept` in another table cannot undo that. These rules match marks that only our table sets,
so without that table they allow nothing.
"""

from contextlib import suppress
from pathlib import Path

from serviced_sched.runtime.network.ruleset import INSIDE_MARK, MARKS
from serviced_sched.runtime.network.tools import find_tool, run_tool

_COMMENT = ("-m", "comment", "--comment", "serviced-sched", "-j", "ACCEPT")
_INSIDE = ("-m", "mark", "--mark", f"{INSIDE_MARK:#x}/{INSIDE_MARK:#x}", *_COMMENT)
_RULES = {
    "DOCKER-USER": _INSIDE,
    "FORWARD": ("-m", "mark", "!", "--mark", f"0x0/{MARKS:#x}", *_COMMENT),
    "INPUT": _INSIDE,  # the containers' DNS
}
_LEGACY_TABLES = Path("/proc/net/ip_tables_names")


def missing_rules(listed: list[str]) -> list[tuple[str, ...]]:
    """Returns the arguments that add each missing rule, given the lines of `iptables -S`."""
    commands = []
    for chain, rule in _RULES.items():
        rules = [line for line in listed if line.startswith(f"-A {chain} ")]
        exists = any(line.split()[:2] in (["-N", chain], ["-P", chain]) for line in listed)
        if exists and _as_listed(chain) not in rules:
            # In FORWARD it comes after Docker's own chains, and so after the operator's rules.
            docker_rules = (n for n, line in enumerate(rules, 1) if " -j DOCKER" in line)
            after = max(docker_rules, default=0) if chain == "FORWARD" else 0
            commands.append(("-I", chain, str(after + 1), *rule))
    return commands


def ensure_rules() -> None:
    for program in _iptables_commands():
        for command in missing_rules(run_tool(program, "-w", "-S").splitlines()):
            run_tool(program, "-w", *command)


def remove_rules() -> None:
    for program in _iptables_commands():
        listed = run_tool(program, "-w", "-S").splitlines()
        for chain, rule in _RULES.items():
            if _as_listed(chain) in listed:
                run_tool(program, "-w", "-D", chain, *rule)


def _as_listed(chain: str) -> str:
    return " ".join(("-A", chain, *_RULES[chain]))


def _iptables_commands() -> list[str]:
    """Returns the variants to run. In a container, ours may use another backend than Docker's."""
    programs = ["iptables-nft"] if find_tool("iptables-nft") else ["iptables"]
    with suppress(OSError):
        if "filter" in _LEGACY_TABLES.read_text().split() and find_tool("iptables-legacy"):
            programs.append("iptables-legacy")
    return programs
