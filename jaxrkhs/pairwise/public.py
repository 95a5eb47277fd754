"""`gram`, `diagonal`, `matvec` and `check_kernel`."""

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..kernels import Kernel
from ..tracing import compiled
from .embedding import admit, embed
from .matrices import matrix, matrix_diagonal
from .products import product

_matrix = compiled(matrix, static_argnames="precise")
_diagonal = compiled(matrix_diagonal)
_product = compiled(product)


def gram(kernel: Kernel, x: ArrayLike, z: ArrayLike | None = None) -> Float[Array, "n m"]:
    """The matrix Kᵢⱼ = k(xᵢ, zⱼ); without `z`, of `x` with itself. Time n·m·d, memory n·m.

    >>> rk.gram(rk.RBF(2.0), [30000.0, 30002.0])
    Array([[1.        , 0.60653067],
           [0.60653067, 1.        ]], dtype=float32)
    """
    dtype, *batches = admit(kernel, x=x) if z is None else admit(kernel, x=x, z=z)
    if checks.eager():
        size = len(batches[0]) * len(batches[-1])
        checks.fits_in_memory(size, dtype, "This Gram matrix", "matvec never stores it.")
    return _matrix(*embed(kernel, dtype, *batches))


def diagonal(kernel: Kernel, x: ArrayLike) -> Float[Array, " n"]:
    """k(xᵢ, xᵢ), in time and memory linear in n.

    >>> rk.diagonal(rk.Linear(), [[3.0, 4.0]])
    Array([25.], dtype=float32)
    """
    return _diagonal(*embed(kernel, *admit(kernel, x=x)))


def matvec(kernel: Kernel, x: ArrayLike, z: ArrayLike, v: ArrayLike) -> Float[Array, "n ..."]:
    """K(x, z) v, for `v` of shape (m,) or (m, k).

    Time n·m·(d + k). K is never stored, so memory is linear in n + m, in any derivative too.

    >>> rk.matvec(rk.Linear(), [1.0, 2.0], [3.0, 4.0], [1.0, 1.0])
    Array([ 7., 14.], dtype=float32)
    """
    symmetric, vector = x is z, checks.array(v, "v")
    dtype, *batches = admit(kernel, vector, **({"x": x} if symmetric else {"x": x, "z": z}))
    vector = checks.floats(checks.columns(vector, "v", batches[-1], "z"), dtype)
    checks.finite(vector, "v")
    embedded, rows, *columns = embed(kernel, dtype, *batches)
    return _product(embedded, rows, columns[0] if columns else None, vector)


def check_kernel(kernel: Kernel, x: ArrayLike) -> None:
    """Raise `ValueError` unless the kernel is symmetric and positive semi-definite on `x`.

    It reads values, so call it outside `jit`. Time n³, memory n²: a few hundred points will do.

    >>> rk.check_kernel(rk.Matern(1.5), jnp.arange(10.0))
    """
    dtype, points = admit(kernel, x=x)
    n = len(points)
    checks.fits_in_memory(3 * n * n, np.float64, "check_kernel", "Check a sample of the rows.")
    values = np.asarray(_matrix(*embed(kernel, dtype, points), precise=True), np.float64)
    if n == 0:
        return
    if not np.isfinite(values).all():
        i, j = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(f"The kernel is not finite: k(x[{i}], x[{j}]) = {values[i, j]}.")
    # Judged with the diagonal scaled to 1, so that large points cannot hide a fault at small ones.
    root = np.sqrt(np.abs(np.diag(values)))
    root = np.where(root > 0, root, root.max() or 1)
    scaled = values / np.outer(root, root)
    rounding = 2e-6 if dtype == np.float32 else 2e-11
    i, j = np.unravel_index(np.argmax(np.abs(scaled - scaled.T)), scaled.shape)
    if abs(scaled[i, j] - scaled[j, i]) > 10 * rounding:
        raise ValueError(
            f"The kernel is not symmetric: k(x[{i}], x[{j}]) = {values[i, j]:.6g}, "
            f"but k(x[{j}], x[{i}]) = {values[j, i]:.6g}."
        )
    spectrum = np.linalg.eigvalsh(scaled)
    if spectrum[0] < -rounding * (np.sqrt(n) + abs(spectrum[-1])):
        spectrum = np.linalg.eigvalsh(values)
        raise ValueError(
            "The kernel is not positive semi-definite: its Gram matrix on x has the eigenvalue "
            f"{spectrum[0]:.6g}, beside a largest of {spectrum[-1]:.6g}."
        )
