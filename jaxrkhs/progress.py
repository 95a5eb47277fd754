"""Progress bars for loops that run inside a compiled program."""

import functools
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from tqdm import tqdm

from . import checks

_bars: dict[str, tqdm] = {}
_interrupted = threading.Event()


def report(label: str, steps: Array, total: Any, done: Array, **figures: Array) -> Array:
    """Show the state of a loop on the bar `label`. Returns whether the user pressed Ctrl-C."""
    return jax.pure_callback(
        functools.partial(_show, label),
        jax.ShapeDtypeStruct((), bool),
        *jax.lax.stop_gradient((steps, total, done, figures)),
        vmap_method="broadcast_all",
    )


def pressed(label: str | None, after: Array) -> Any:
    """Whether the user pressed Ctrl-C, for the loops inside a long step.

    It is asked only where there is a bar, and anew for each value of `after`.
    """
    if label is None:
        return np.False_
    return jax.pure_callback(
        lambda like: np.full(np.shape(like), _interrupted.is_set()),
        jax.ShapeDtypeStruct((), bool),
        after,
        vmap_method="broadcast_all",
    )


def _show(label: str, steps: Any, total: Any, done: Any, figures: dict[str, Any]) -> np.ndarray:
    steps, done = np.asarray(steps), np.asarray(done)
    if label not in _bars:
        _bars[label] = tqdm(desc=label, total=int(np.asarray(total).max()), unit="step")
    bar = _bars[label]
    bar.set_postfix({name: np.asarray(v).max() for name, v in figures.items()}, refresh=False)
    bar.update(int(steps.max()) - bar.n)
    if done.all() or _interrupted.is_set():
        _bars.pop(label).close()
    return np.full(done.shape, _interrupted.is_set())


def interruptible[Result](run: Callable[[], Result], progress: bool) -> Result:
    """`run()`. If it shows a bar, Ctrl-C ends its loops at their next step, and then raises."""
    if not (progress and checks.eager() and threading.current_thread() is threading.main_thread()):
        return run()
    previous = signal.signal(signal.SIGINT, lambda *_: _interrupted.set())
    try:
        result = run()
        # Python handles a signal only between its own instructions, so it must not block here.
        while not all(
            leaf.is_ready() for leaf in jax.tree.leaves(result) if hasattr(leaf, "is_ready")
        ):
            time.sleep(0.002)
        if _interrupted.is_set():
            raise KeyboardInterrupt
        return result
    finally:
        signal.signal(signal.SIGINT, previous)
        _interrupted.clear()
