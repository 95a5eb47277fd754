"""What a case is, and how one contender is measured in a process of its own."""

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


@dataclass
class Case:
    """One problem. A subclass gives its inputs, and a `@contender` method for each library.

    A contender takes the inputs `p` and a `Clock`, and returns a dict. Its `answer` is compared
    with the reference, its scalars are printed, and its other arrays are there for `score`.
    """

    name: str
    dtype: str = field(default="float32", kw_only=True)
    skip: tuple[str, ...] = field(default=(), kw_only=True)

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
        return sorted(names, key=lambda name: not name.startswith("ours"))

    def installed(self, name):
        return all(find_spec(module.split(".")[0]) for module in getattr(self, name).needs)


def contender(*needs, compiles=False):
    """Marks a method as a contender that needs these modules, which load before the clock starts.

    With `jax` or `torch` among them, the inputs arrive as that library's arrays on its device.
    """

    def mark(method):
        method.needs, method.compiles = needs, compiles or "jax" in needs
        return method

    return mark


our_contender = contender("jax", "jaxrkhs")


@dataclass
class Timing:
    first: float
    warm: float
    peak: int


class Clock:
    """`clock(call, stage)` times the call, cold and then warm, and returns its result."""

    def __init__(self, wait, compiles):
        self.wait, self.compiles = wait, compiles
        self.baseline = peak_memory()
        self.stages = {}

    def __call__(self, call, stage="", *, repeat=True):
        result, first = self._time(call)
        warm = []
        if repeat and (self.compiles or first < SLOW_SECONDS):
            while sum(warm) < REPEAT_SECONDS and len(warm) < MAX_REPEATS:
                del result  # Or two results would count towards the peak.
                result, seconds = self._time(call)
                warm.append(seconds)
        self.stages[stage] = Timing(first, min([first, *warm]), peak_memory())
        return result

    def _time(self, call):
        start = time.perf_counter()
        result = call()
        self.wait(result)
        return result, time.perf_counter() - start


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def map_arrays(function, values):
    return {k: function(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}


def cast(values, dtype):
    return map_arrays(lambda a: a.astype(dtype, "C") if a.dtype.kind == "f" else a, values)


def measure(case, name, inputs):
    """Runs one contender in this process, and gives its timings and its results."""
    method = getattr(case, name)
    for module in method.needs:
        import_module(module)
    if "jax" in method.needs:
        jax.config.update("jax_enable_x64", case.dtype == "float64")
        inputs, wait = map_arrays(jax.device_put, inputs), jax.block_until_ready
    elif "torch" in method.needs:
        device, backend = ("cuda", torch.cuda) if torch.cuda.is_available() else ("cpu", torch.cpu)
        inputs = map_arrays(lambda a: torch.as_tensor(a, device=device), inputs)
        wait = lambda _: backend.synchronize()  # noqa: E731
    else:
        wait = lambda _: None  # noqa: E731
    wait(inputs)
    clock = Clock(wait, method.compiles)
    result = method(SimpleNamespace(**inputs), clock)
    return clock.stages, {key: to_numpy(value) for key, value in result.items()}


def to_numpy(value):
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


class Crashed(Exception):
    """A process ended without a result. The arguments are the cause and all that it printed."""


def isolated(function, *args):
    """`function(*args)` in a new process, whose output is shown only if it fails."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A direct child would inherit this process's peak memory; a fork server's does not.
        context = multiprocessing.get_context("forkserver")
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        (folder / "log").touch()
        process = context.Process(target=serve, args=(folder,))
        process.start()
        process.join()
        if process.exitcode == 0:
            return pickle.loads((folder / "result").read_bytes())
        log = (folder / "log").read_text(errors="replace").strip()
        if process.exitcode < 0:
            raise Crashed(signal.Signals(-process.exitcode).name, log)
        raise Crashed(log.rpartition("\n")[2] or f"exit status {process.exitcode}", log)


def serve(folder):
    with open(folder / "log", "w") as log, open(folder / "call", "rb") as call:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        function, args = pickle.load(call)
    (folder / "result").write_bytes(pickle.dumps(function(*args)))
