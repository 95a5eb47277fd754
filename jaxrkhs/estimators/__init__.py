"""scikit-learn estimators. `KernelRidge`, `SVC` and `SVR` replace its own by a change of import.

They take and return NumPy arrays, and compute in float32 for float32 input and otherwise in
float64, whatever JAX's x64 setting is. scikit-learn comes with the extra `jaxrkhs[sklearn]`.
"""

from ..kernels import Laplacian
from .smooth import KernelLogisticRegression, KernelRidge
from .svm import SVC, SVR

__all__ = ["SVC", "SVR", "KernelLogisticRegression", "KernelRidge", "Laplacian"]
