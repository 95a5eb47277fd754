"""Kernel values for many pairs of points: the one place that knows tiles, precision and devices.

`gram`, `diagonal`, `matvec` and `check_kernel` are public. The layers above call `admit` and
`embed` once, and then work with `matrix`, `matrix_diagonal` and `product`.
"""

from .choice import with_best_form
from .embedding import Embedded, Points, admit, cost, count, embed, take
from .forms import Tiler
from .matmul import transposed_times
from .matrices import matrix, matrix_diagonal
from .products import product
from .public import check_kernel, diagonal, gram, matvec
from .sparse import sparse_product
from .tiles import as_vector, even_size, join, split

__all__ = [
    "Embedded",
    "Points",
    "Tiler",
    "admit",
    "as_vector",
    "check_kernel",
    "cost",
    "count",
    "diagonal",
    "embed",
    "even_size",
    "gram",
    "join",
    "matrix",
    "matrix_diagonal",
    "matvec",
    "product",
    "sparse_product",
    "split",
    "take",
    "transposed_times",
    "with_best_form",
]
