"""What a case is, and how one contender is measured in a process of its own."""

import math
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bench.lazy import jax, torch

SLOW_SECONDS = 8.0  # Beyond this, a call that compiles nothing is as warm as it will get.
REPEAT_SECONDS = 2.0  # Warm calls go on for this long, so a slow one is made once.
MAX_REPEATS = 100
BRIEF_REPEAT_SECONDS = 0.3  # The same under a deadline.
OVERRUN = 3  # Under a deadline, a contender is ended at this many times its case's `seconds`.
MOST_KEPT = 0.7  # The share of a deadline that may be kept back, so that early peers run too.
START_SECONDS = 4.0  # With less than this left, a process would only import and find its device.


@dataclass
class Case:
    """One problem. A subclass gives its inputs, and a `@contender` method for each library.

    A contender takes the inputs `p` and a `Clock`, and returns a dict. Its `answer` is compared
    with the reference, and an `answer STAGE` with ours; its scalars are printed, and its other
    arrays are there for `score`.

    `seconds` is what a deadline keeps back for each process of ours, compilation included. With
    `once`, no call is repeated, and with `brief` few are. `exact_by` names a contender whose answer
    in float64 is the oracle.
    """

    name: str
    dtype: str = field(default="float32", kw_only=True)
    skip: tuple[str, ...] = field(default=(), kw_only=True)
    seconds: float = field(default=15.0, kw_only=True)
    once: bool = field(default=False, kw_only=True)
    brief: bool = field(default=False, kw_only=True)
    exact_by: str | None = field(default=None, kw_only=True)

    def inputs(self, data):
        """A dict of NumPy arrays and plain values; the float arrays are then cast to `dtype`."""
        raise NotImplementedError

    def oracle(self, p):
        """The exact answer, where that is cheap. `p` holds the inputs in float64."""
        return None

    def score(self, p, result):
        """Figures of quality, worked out in float64 and in the same way for every contender."""
        return {}

    def contenders(self):
        """The contenders' names, ours first."""
        names = [n for n in dir(self) if hasattr(getattr(self, n), "needs") and n not in self.skip]
        return sorted(names, key=lambda name: not is_ours(name))

    def installed(self, name):
        return all(find_spec(module.split(".")[0]) for module in getattr(self, name).needs)


def is_ours(name):
    return name.startswith("ours")


def contender(*needs, compiles=False):
    """Marks a method as a contender that needs these modules, which load before the clock starts.

    With `jax` or `torch` among them, the inputs arrive as that library's arrays on its device.
    """

    def mark(method):
        method.needs, method.compiles = needs, compiles or "jax" in needs
        return method

    return mark


our_contender = contender("jax", "jaxrkhs")


class Schedule:
    """Shares the time until a deadline, if there is one, among a plan's (case, contenders)."""

    def __init__(self, plan, seconds=None):
        self.plan, self.seconds = plan, seconds
        self.end = None if seconds is None else time.monotonic() + seconds

    def repeat_seconds(self, case):
        if case.once:
            return 0.0
        return REPEAT_SECONDS if self.end is None and not case.brief else BRIEF_REPEAT_SECONDS

    def limit(self, case, essential):
        """The seconds that a process may take now; 0 if it is not worth starting.

        A peer leaves all that is kept back for later cases, and an essential process leaves half.
        """
        if self.end is None:
            return math.inf
        later = self.plan[[c for c, _ in self.plan].index(case) + 1 :]
        kept = sum(c.seconds * sum(map(is_ours, names)) for c, names in later)
        kept = min(kept, MOST_KEPT * self.seconds)
        left = self.end - time.monotonic() - (kept / 2 if essential else kept)
        return min(left, OVERRUN * case.seconds) if left >= START_SECONDS else 0


@dataclass
class Timing:
    first: float
    warm: float
    peak: int


class Clock:
    """`clock(call, stage)` times the call, cold and then warm, and returns its result."""

    def __init__(self, backend, compiles, repeat_seconds):
        self.backend, self.compiles, self.repeat_seconds = backend, compiles, repeat_seconds
        self.baseline = backend.peak()
        self.stages = {}

    def __call__(self, call, stage="", *, repeat=True):
        result, first = self._time(call)
        warm = []
        if repeat and (self.compiles or first < SLOW_SECONDS):
            while sum(warm) < self.repeat_seconds and len(warm) < MAX_REPEATS:
                del result  # Or two results would count towards the peak.
                result, seconds = self._time(call)
                warm.append(seconds)
        self.stages[stage] = Timing(first, min([first, *warm]), self.backend.peak())
        return result

    def _time(self, call):
        start = time.perf_counter()
        result = call()
        self.backend.wait(result)
        return result, time.perf_counter() - start


class Host:
    """Where a contender's arrays live: how to put one there, wait for it, and read the peak."""

    platform = "cpu"

    def put(self, array):
        return array

    def wait(self, result):
        pass

    def peak(self):
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class JaxDevice(Host):
    def __init__(self, dtype):
        jax.config.update("jax_enable_x64", dtype == "float64")
        self.device = jax.devices()[0]
        self.platform = self.device.platform

    def put(self, array):
        return jax.device_put(array)

    def wait(self, result):
        jax.block_until_ready(result)

    def peak(self):
        if self.platform == "cpu":
            return super().peak()
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use", math.nan)


class TorchDevice(Host):
    def __init__(self):
        torch.set_float32_matmul_precision("highest")  # No TF32.
        self.gpu = torch.cuda.is_available()
        self.platform = "gpu" if self.gpu else "cpu"

    def put(self, array):
        return torch.as_tensor(array, device="cuda" if self.gpu else "cpu")

    def wait(self, result):
        if self.gpu:
            torch.cuda.synchronize()

    def peak(self):
        return torch.cuda.max_memory_allocated() if self.gpu else super().peak()


def map_arrays(function, values):
    return {k: function(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}


def cast(values, dtype):
    return map_arrays(lambda a: a.astype(dtype, "C") if a.dtype.kind == "f" else a, values)


def measure(case, name, inputs, repeat_seconds):
    """Runs one contender in this process, and gives its timings, results and platform."""
    method = getattr(case, name)
    for module in method.needs:
        import_module(module)
    if "jax" in method.needs:
        backend = JaxDevice(case.dtype)
    else:
        backend = TorchDevice() if "torch" in method.needs else Host()
    inputs = map_arrays(backend.put, inputs)
    backend.wait(inputs)
    clock = Clock(backend, method.compiles, repeat_seconds)
    result = method(SimpleNamespace(**inputs), clock)
    return clock.stages, {key: to_numpy(value) for key, value in result.items()}, backend.platform


def to_numpy(value):
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


class Crashed(Exception):
    """A process ended without a result. The arguments are the cause and all that it printed."""


def isolated(function, *args, limit=math.inf):
    """`function(*args)` in a new process, whose output is shown only if it fails.

    The process is killed if it takes more than `limit` seconds.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A direct child would inherit this process's peak memory; a fork server's does not.
        context = multiprocessing.get_context("forkserver")
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        (folder / "log").touch()
        process = context.Process(target=serve, args=(folder,))
        process.start()
        process.join(limit if limit < math.inf else None)
        if overran := process.is_alive():
            process.kill()
            process.join()
        if process.exitcode == 0:
            return pickle.loads((folder / "result").read_bytes())
        log = (folder / "log").read_text(errors="replace").strip()
        if overran:
            raise Crashed(f"ended at its time limit of {limit:.0f} s", log)
        if process.exitcode < 0:
            raise Crashed(signal.Signals(-process.exitcode).name, log)
        raise Crashed(log.rpartition("\n")[2] or f"exit status {process.exitcode}", log)


def serve(folder):
    with open(folder / "log", "w") as log, open(folder / "call", "rb") as call:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        function, args = pickle.load(call)
    (folder / "result").write_bytes(pickle.dumps(function(*args)))
