"""The LAPACK routines that the solvers rest on.

Under `vmap` on a CPU they run one matrix after another. Two batched LAPACK calls in one program
can each wait for the threads that the other holds, and then the process hangs.
"""

from jax import lax
from jaxtyping import Array

from ..tracing import Device, deferred


@deferred(len, serial=True)
def lower_factor(device: Device, matrix: Array) -> Array:
    """L with L Lᵀ = `matrix`, of which only the lower half is read; NaN if there is none."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


@deferred(len, serial=True)
def eigenpairs(device: Device, matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, rising, and its eigenvectors as columns."""
    vectors, values = lax.linalg.eigh(matrix)
    return values, vectors


@deferred(lambda lower, v: len(v), serial=True)
def substitute(device: Device, lower: Array, v: Array, transposed: bool = False) -> Array:
    """L⁻¹ v, or L⁻ᵀ v."""
    return lax.linalg.triangular_solve(lower, v, left_side=True, lower=True, transpose_a=transposed)
