"""The verbs that fit a function, what they return, and the derivative that they share."""

from ..solvers.exact import CG, Cholesky
from ..solvers.newton import Newton
from ..solvers.preconditioned import Descent
from .descend import descend, step
from .factor import factor
from .fit import fit
from .ridge import ridge
from .solution import Solution
from .svm import svm, svr

__all__ = [
    "CG",
    "Cholesky",
    "Descent",
    "Newton",
    "Solution",
    "descend",
    "factor",
    "fit",
    "ridge",
    "step",
    "svm",
    "svr",
]
