"""Rebalances Ganeti clusters beside `hbal --ignore-dynu`, and has hbal score both results.

docs/performance.md has the figures.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

WANTED_MARGIN = 0.15
_MEMORY, _PRIMARY, _FREE = 1, 6, 3  # columns of an instance, and of a node


class Run(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float


class Result(NamedTuple):
    moves: int
    score: float
    seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        times = f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU)"
        return f"{self.score:.4f} in {self.moves} moves and {times}"


def run(*command: object) -> Run:
    def cpu() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    began, spent = time.perf_counter(), cpu()
    output = subprocess.check_output([str(word) for word in command], text=True)
    return Run(output, time.perf_counter() - began, cpu() - spent)


def hbal_score(text: str) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".data") as file:
        file.write(text)
        file.flush()
        output = run("hbal", "-t", file.name, "--ignore-dynu", "-l", 0).output
    return float(re.findall(r"Initial score: (\S+)", output)[0])


def apply_moves(text: str, moves: Sequence[tuple[str, str, str]]) -> str:
    """Applies each (instance, from, to) to the file, without the product's reader or writer."""
    groups, *tables, rest = text.split("\n\n", 3)
    nodes, instances = (
        {line.split("|")[0]: line.split("|") for line in table.splitlines()} for table in tables
    )
    for name, source, target in moves:
        instance = instances[name]
        memory = int(instance[_MEMORY])
        if instance[_PRIMARY] != source or int(nodes[target][_FREE]) < memory:
            raise ValueError(f"{name} cannot move from {source} to {target}")
        instance[_PRIMARY] = target
        for node, change in ((nodes[source], memory), (nodes[target], -memory)):
            node[_FREE] = str(int(node[_FREE]) + change)
    rewritten = ("\n".join(map("|".join, table.values())) for table in (nodes, instances))
    return "\n\n".join([groups, *rewritten, rest])


def run_rebalance(path: Path, budget: int | None) -> Result:
    limit = () if budget is None else ("--max-moves", budget)
    command = sys.executable, "-m", "serviced_sched", "rebalance", "-o", "json", "--cluster", path
    done = run(*command, *limit)
    moves = [(m["service"], m["from"], m["to"]) for m in json.loads(done.output)["moves"]]
    return Result(len(moves), hbal_score(apply_moves(path.read_text(), moves)), *done[1:])


def run_hbal(path: Path, budget: int | None) -> Result:
    done = run("hbal", "-t", path, "--ignore-dynu", *(() if budget is None else ("-l", budget)))
    moves = re.findall(r"^ *\d+\. (\S+) +(\S+) +=> (\S+)", done.output, re.MULTILINE)
    return Result(len(moves), hbal_score(apply_moves(path.read_text(), moves)), *done[1:])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.data")
    parser.add_argument("names", nargs="*", default=["skew-20-200", "tags-20-200"])
    parser.add_argument("--moves", type=int, help="the most moves that hbal may make")
    parser.add_argument("--alone", action="store_true", help="use hbal only to score")
    options = parser.parse_args(arguments)
    missed = False
    for name in options.names:
        path, budget = options.folder / f"{name}.data", options.moves
        print(f"{name}: {hbal_score(path.read_text()):.4f} at first", flush=True)
        if options.alone:
            print(f"  rebalance  {run_rebalance(path, budget)}")
            continue
        baseline = run_hbal(path, budget)
        own = run_rebalance(path, baseline.moves)
        margin = 1 - own.score / baseline.score if baseline.score else 0.0
        print(f"  hbal       {baseline}\n  rebalance  {own}: {margin:.0%} lower")
        missed |= margin < WANTED_MARGIN or own.moves > baseline.moves
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
