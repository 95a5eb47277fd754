"""The Hilbert space of a kernel: its functions, their geometry, and gradients of functionals."""

from .function import Function, mean_embedding, representer
from .geometry import inner, mmd2, norm, squared_norm
from .gradient import grad, value_and_grad
from .projection import project, select_centers

__all__ = [
    "Function",
    "grad",
    "inner",
    "mean_embedding",
    "mmd2",
    "norm",
    "project",
    "representer",
    "select_centers",
    "squared_norm",
    "value_and_grad",
]
