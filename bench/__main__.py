"""Runs jaxrkhs and each installed peer on the same input, and prints a Markdown table.

first   the first call in a new process, with compilation and without imports
warm    the best later call; a slow call that compiles nothing is made only once
peak    the most memory that the process has held so far, imports and data included; on a
        GPU, the most that its library has allocated there, the compiler's trials included
ratio   this row's warm time over ours: above 1, jaxrkhs is faster
error   the largest difference from a float64 oracle, or else from our answer, over the
        standard deviation of that reference

--gpu runs another suite, sized for a card with 80 GB, on generated data and in under eight
minutes. A contender that overruns is ended, and peers are left out first when time is short: name
a case to give it more. Peers compute in float32 without TF32. The `target` cases run once.
"""

import argparse
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from bench import table
from bench.cases import CASES, gpu
from bench.data import Data
from bench.harness import Crashed, Schedule


def main():
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a prefix or a glob; all cases by default")
    add("--data", type=Path, metavar="DIR", help="holds NAME.npz; generated data by default")
    add("--deadline", type=float, metavar="SECONDS", help=f"{gpu.DEADLINE} with --gpu, else none")
    add("--gpu", action="store_true", help="run the GPU suite instead")
    add("--list", action="store_true", help="list the cases and their contenders")
    add("--only", nargs="+", metavar="NAME", help="run only these contenders (prefixes or globs)")
    add("--scale", type=float, default=1.0, help="multiply the numbers of rows by this")
    add("--seed", type=int, default=0)
    args = parser.parse_args()

    suite = gpu.CASES if args.gpu else CASES
    for pattern in args.cases:
        if not any(matches(case.name, [pattern]) for case in suite):
            parser.error(f"no case matches {pattern!r}; see --list")
    if args.data and args.gpu:
        parser.error("--gpu needs more rows than the files have, and takes no --data")
    if args.deadline is not None and not args.deadline > 0:
        parser.error("--deadline must be positive")
    if args.data and not args.data.is_dir():
        parser.error(f"{args.data} is not a directory")
    if args.scale <= 0:
        parser.error("--scale must be positive")
    plan = [
        (case, names)
        for case in suite
        if matches(case.name, args.cases)
        and (names := [name for name in case.contenders() if matches(name, args.only)])
    ]
    if not plan:
        parser.error(f"these cases have no contender among {args.only}; see --list")
    if args.gpu:
        plan = gpu.with_ceilings(plan)

    if args.list:
        for case, names in plan:
            print(f"{case.name:32}{' '.join(names)}")
        return 0
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX takes most of a card at once.
    data = Data(args.data, args.scale, args.seed)
    schedule = Schedule(plan, args.deadline or (gpu.DEADLINE if args.gpu else None))
    try:
        platform = table.print_header(data, args.gpu)
    except Crashed as crash:
        cause, log = crash.args
        return f"{log}\nJAX did not start: {cause}"
    finished = [table.print_case(case, names, data, schedule, platform) for case, names in plan]
    return 0 if all(finished) else 1


def matches(name, patterns):
    return not patterns or any(fnmatchcase(name, f"{pattern}*") for pattern in patterns)


if __name__ == "__main__":
    sys.exit(main())
