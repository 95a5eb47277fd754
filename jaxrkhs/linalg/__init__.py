"""Linear algebra on kernel matrices. All of it runs inside deferred functions."""

from .cg import Iterate, conjugate_gradients
from .cholesky import Triangle, cholesky, dense_blocks, tile_size
from .gram import Gram, is_small
from .lowrank import LowRank, pivoted_cholesky
from .system import Curvature, System

__all__ = [
    "Curvature",
    "Gram",
    "Iterate",
    "LowRank",
    "System",
    "Triangle",
    "cholesky",
    "conjugate_gradients",
    "dense_blocks",
    "is_small",
    "pivoted_cholesky",
    "tile_size",
]
