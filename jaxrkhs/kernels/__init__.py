"""Kernels: their formulas, their algebra and feature maps."""

from .base import Constant, Kernel, Product, Scaled, Sum
from .dot import Linear, Polynomial
from .laplacian import Laplacian
from .mapped import Mapped, Precomputed, rbf_features
from .parameters import constrain, unconstrain
from .radial import RBF, Matern, Periodic, Radial, RationalQuadratic

__all__ = [
    "RBF",
    "Constant",
    "Kernel",
    "Laplacian",
    "Linear",
    "Mapped",
    "Matern",
    "Periodic",
    "Polynomial",
    "Precomputed",
    "Product",
    "Radial",
    "RationalQuadratic",
    "Scaled",
    "Sum",
    "constrain",
    "rbf_features",
    "unconstrain",
]
