"""Regularised risk minimisation with any smooth convex loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .. import checks
from ..kernels import Kernel
from ..solvers.newton import Newton
from ..solvers.preconditioned import Descent
from ..tracing import Program, stage
from .minimise import minimise
from .request import Request
from .solution import Solution, deliver


def fit(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    loss: Callable[[Any, Any], Any],
    reg: ArrayLike,
    *,
    outputs: int | None = None,
    solver: Newton | Descent | None = None,
    centers: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    init: Solution | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> Solution:
    """Minimise Σᵢ weightsᵢ · loss(f(xᵢ) + b, yᵢ) + (reg / 2) ‖f‖².

    Args:
        y: (n,), or (n, k) for k outputs.
        loss: `loss(prediction, target)` on one row, convex and differentiable in the prediction,
            such as optax's smooth losses. It gives a scalar, or a number for each output, which
            are summed. A loss with a corner does not converge: use `svm` or `svr`.
        reg: a positive scalar; 1 / C of scikit-learn's logistic regression.
        outputs: the number of outputs, where `y` does not show it. Integers in `y` are then class
            labels, from 0 to `outputs` − 1.
        solver: `Newton()`, the default, or `Descent()`.
        centers: restricts f to their span, for time n·m a pass.
        weights: one for each row; 0 removes a row, and 2 doubles it.
        intercept: whether to fit an unpenalised b. A softmax's has mean zero.
        init: an earlier `Solution` to start from.
        tol: on the duality gap ‖∇J‖² / (2 reg) over |J|. By default, whatever brings the
            predictions within 2e-3 of their spread in float32, and 1e-6 in float64.
        key: seeds the preconditioner and the batches.

    It is differentiable in the kernel, in every array and in what `loss` captures, at the cost of
    one more linear solve.

    >>> x, labels = jnp.array([0.0, 1.0, 4.0, 5.0, 9.0]), jnp.array([0, 0, 1, 1, 2])
    >>> loss = optax.softmax_cross_entropy_with_integer_labels
    >>> rk.fit(rk.RBF(), x, labels, loss, 0.1, outputs=3).predict(x).argmax(axis=1)
    Array([0, 0, 1, 1, 2], dtype=int32)
    """
    if not isinstance(solver, Newton | Descent | None):
        raise TypeError(f"fit's solver must be Newton() or Descent(), not {solver!r}.")
    if not callable(loss):
        raise TypeError(f"loss must be a function of (prediction, target), not {loss!r}.")
    request = Request.of(kernel, x, y, weights, centers, labels=outputs is not None)
    if outputs is not None:
        request = _with_outputs(request, checks.count(outputs, "outputs", 1))
    regs = request.scalar(reg, "reg")
    checks.positive(regs, "reg")
    problem = request.problem(regs, intercept, _staged(loss, request))
    solver = solver or Newton()
    result = minimise("fit", request, problem, solver, init, tol, max_steps, key, progress)
    return deliver(result.solution, "fit", result.advice, silent=result.silent)


def _with_outputs(request: Request, k: int) -> Request:
    y = request.y
    if not checks.is_float(y):
        what = f"a class label from 0 to {k - 1}, as it holds integers and outputs is {k}"
        checks.require(y, "y", lambda v: (v >= 0) & (v < k), what)
        y = (y[:, 0] if request.shape == (1,) else y).astype("int32")
    return dataclasses.replace(request, y=y, shape=(k,))


def _staged(loss: Callable[[Any, Any], Any], request: Request) -> Program:
    """`loss` as `Problem` takes it: from a prediction of shape (k,) to a scalar."""
    shape, dtype = request.shape, request.dtype
    target = jax.ShapeDtypeStruct(request.y.shape[1:], request.y.dtype)

    def total(prediction: Array, target: Array) -> Array:
        try:
            value = jnp.asarray(loss(prediction.reshape(shape), target))
        except (TypeError, ValueError, IndexError) as error:
            error.add_note(
                f"loss was given one row: a prediction of shape {shape} and a {target.dtype} "
                f"target of shape {target.shape}. For class labels, pass integers and outputs=."
            )
            raise
        if value.size != 1:
            checks.shape(value, "The loss of one row", shape, "that is a prediction's")
        return value.sum().astype(dtype)

    def evenly(prediction: Array, target: Array) -> Array:
        # Smooth losses are often written with `abs` and `maximum`, whose derivatives at exactly 0
        # do not add up to the right one. Every fit starts there, so it looks to both sides.
        aside = jnp.where(prediction == 0, jnp.finfo(dtype).tiny ** 0.9, 0).astype(dtype)
        sides = prediction[None] + aside[None] * jnp.array([[1], [-1]], dtype)
        return jnp.sum(jax.vmap(total, (0, None))(sides, target) / 2)

    return stage(evenly, jax.ShapeDtypeStruct((request.outputs,), dtype), target)
