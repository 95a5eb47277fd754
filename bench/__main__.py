"""Runs jaxrkhs and each installed peer on the same input, and prints a Markdown table.

first   the first call in a new process, with compilation and without imports
warm    the best later call; a slow call that compiles nothing is made only once
peak    the most memory that the process has held so far, imports and data included
ratio   this row's warm time over ours: above 1, jaxrkhs is faster
error   the largest difference from a float64 oracle, or else from our answer, over the
        standard deviation of that reference
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from bench import table
from bench.cases import CASES
from bench.data import Data


def main():
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a prefix or a glob; all cases by default")
    add("--data", type=Path, metavar="DIR", help="holds NAME.npz; generated data by default")
    add("--list", action="store_true", help="list the cases and their contenders")
    add("--only", nargs="+", metavar="NAME", help="run only these contenders (prefixes or globs)")
    add("--scale", type=float, default=1.0, help="multiply the numbers of rows by this")
    add("--seed", type=int, default=0)
    args = parser.parse_args()

    for pattern in args.cases:
        if not any(matches(case.name, [pattern]) for case in CASES):
            parser.error(f"no case matches {pattern!r}; see --list")
    if args.data and not args.data.is_dir():
        parser.error(f"{args.data} is not a directory")
    if args.scale <= 0:
        parser.error("--scale must be positive")
    plan = [
        (case, names)
        for case in CASES
        if matches(case.name, args.cases)
        and (names := [name for name in case.contenders() if matches(name, args.only)])
    ]
    if not plan:
        parser.error(f"these cases have no contender among {args.only}; see --list")

    if args.list:
        for case, names in plan:
            print(f"{case.name:32}{' '.join(names)}")
        return 0
    data = Data(args.data, args.scale, args.seed)
    table.print_header(data)
    return 0 if all([table.print_case(case, names, data) for case, names in plan]) else 1


def matches(name, patterns):
    return not patterns or any(fnmatchcase(name, f"{pattern}*") for pattern in patterns)


if __name__ == "__main__":
    sys.exit(main())
