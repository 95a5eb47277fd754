"""The whole sweep, of over 10,000 cases: `python -m tests.sweep [PATTERN…]`."""

import sys
import time
from collections import Counter
from fnmatch import fnmatch

import jax

from tests.sweep.setups import WHOLE
from tests.sweep.verdicts import FAULTS, judge

total = Counter()
for setup, cases in WHOLE.items():
    if any(fnmatch(str(setup), f"{pattern}*") for pattern in sys.argv[1:] or ["*"]):
        counts, start = Counter(), time.perf_counter()
        for seed in range(cases):
            verdict, line = judge(setup, seed)
            counts[verdict] += 1
            if verdict in FAULTS:
                print("   ", line)
        summary = ", ".join(f"{count} {verdict.name.lower()}" for verdict, count in counts.items())
        print(f"{setup}: {summary} ({time.perf_counter() - start:.0f} s)", flush=True)
        total += counts
        jax.clear_caches()
print(*(f"{count:6} {verdict.value}" for verdict, count in total.items()), sep="\n")
sys.exit(any(total[fault] for fault in FAULTS))
