"""The verbs that fit a function, what they return, and the derivative that they share."""

from ..solvers.exact import CG, Cholesky
from .descend import descend, step
from .ridge import ridge
from .solution import Solution

__all__ = ["CG", "Cholesky", "Solution", "descend", "ridge", "step"]
