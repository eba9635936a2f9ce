"""Runs seeds of the deterministic simulation. Exits with 1 if any violates an invariant."""

import argparse
import gc
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.moves import run_kill_seed, run_move_seed
from tests.simulation.seeds import run_seed

SCENARIOS = {"general": run_seed, "kills": run_kill_seed, "moves": run_move_seed}


def parse_seed_range(text):
    first, _, end = text.partition(":")
    if not (first.isdigit() and end.isdigit() and int(first) < int(end)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of seeds, such as 0:300")
    return range(int(first), int(end))


def run_and_summarize(run, seed):
    violation, injected, _ = run(seed)
    return seed, violation and (violation.invariant, str(violation)), injected


def run_many(run, seeds, jobs):
    began, failures, injected = time.monotonic(), defaultdict(list), Counter()
    with ProcessPoolExecutor(jobs, initializer=gc.freeze) as pool:
        outcomes = pool.map(partial(run_and_summarize, run), seeds, chunksize=4)
        for seed, violation, faults in outcomes:
            injected += faults
            if violation:
                print(f"seed {seed}: {violation[1]}", file=sys.stderr)
                failures[violation[0]].append(seed)
    for fault, number in sorted(injected.items()):
        print(f"{number:9,}  {fault}")
    for invariant, failed in sorted(failures.items()):
        print(f"\nviolated: {invariant}\n  seeds", *failed)
    failed = sum(map(len, failures.values()))
    print(f"\n{len(seeds):,} seeds, {failed} failed, in {time.monotonic() - began:.0f} s")
    return bool(failed)


def run_one(run, seed, trace):
    outcome = run(seed)
    for line in outcome.kernel.lines() if trace else ():
        print(line)
    print(f"seed {seed}, digest {outcome.digest}: {outcome.violation or 'every invariant held'}")
    return bool(outcome.violation)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "--seeds", type=parse_seed_range, metavar="A:B", help="run from A up to B, without B"
    )
    which.add_argument("--seed", type=int, help="replay one")
    parser.add_argument(
        "--scenario",
        choices=SCENARIOS,
        default="general",
        help="`kills` kills one host at one step of a move of data; `moves` aims faults and "
        "commands at such moves",
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    parser.add_argument("--trace", action="store_true", help="print the seed's history")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.seeds and options.trace:
        parser.error("--trace shows one history; use it with --seed")
    run = SCENARIOS[options.scenario]
    return (
        run_many(run, options.seeds, options.jobs)
        if options.seeds
        else run_one(run, options.seed, options.trace)
    )


if __name__ == "__main__":
    sys.exit(main())
