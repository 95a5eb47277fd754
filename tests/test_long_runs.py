"""A long fit can be interrupted, and many fits leave nothing behind."""

import gc
import signal
import tracemalloc

import jax
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from jaxrkhs import progress
from tests.helpers import compilations, regression


def endless(verb):
    x, y, _ = regression()
    options = {"progress": True, "tol": 0, "max_steps": 10**6}
    if verb == "descend":
        f = rk.Function(rk.RBF(), x, y)
        return rk.descend(rk.squared_norm, f, optax.sgd(1e-6), **options)
    return rk.ridge(rk.RBF(), x, y, 0.1, solver=rk.Descent(batch_size=8), **options)


@pytest.mark.parametrize("verb", ["descend", "ridge"])
def test_ctrl_c_ends_a_fit_at_its_next_step(verb, monkeypatch):
    shown, handler = [], signal.getsignal(signal.SIGINT)

    def update(bar, steps):
        shown.append(steps)
        if len(shown) == 3:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)

    monkeypatch.setattr(progress.tqdm, "update", update)
    with pytest.raises(KeyboardInterrupt):
        endless(verb)
    assert len(shown) == 3
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_thousand_fits_do_not_grow_memory():
    x, y, z = regression()

    def fits(count):
        for scale in np.linspace(1, 2, count).tolist():
            kernel = rk.RBF(scale)
            rk.ridge(kernel, x, y, scale).predict(z)
            if int(1000 * scale) % 10 == 0:  # With code that is new each time.
                mapped = rk.Mapped(kernel, lambda point, s=scale: s * point)
                rk.fit(mapped, x, y, lambda f, y, s=scale: s * (f - y) ** 2, 1.0)
        gc.collect()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    fits(2)
    tracemalloc.start()
    try:
        with compilations() as seen:
            (arrays, size), (later_arrays, later_size) = fits(20), fits(1000)
    finally:
        tracemalloc.stop()
    assert seen == []
    assert later_arrays <= arrays
    assert later_size - size < 200_000
