"""Gram matrices, and products with them."""

from dataclasses import dataclass

import numpy as np

from bench.harness import Case, contender, our_contender
from bench.lazy import jax, jnp, rk, torch
from bench.reference import SAMPLE, gamma, rbf, squared_distances

KERNELS = {
    "rbf": lambda scale: rk.RBF(scale),
    "matern12": lambda scale: rk.Matern(0.5, scale),
    "matern32": lambda scale: rk.Matern(1.5, scale),
    "sum": lambda scale: rk.RBF(scale) + rk.Matern(1.5, 2 * scale),
}


def profile(kernel, r2, exp=lambda t: t.exp(), sqrt=lambda t: t.sqrt()):
    """The same kernels as functions of r², for the peers and the oracle."""
    if kernel == "rbf":
        return exp(-0.5 * r2)
    if kernel == "matern12":
        return exp(-sqrt(r2))
    if kernel == "matern32":
        r = sqrt(3.0 * r2)
        return (1 + r) * exp(-r)
    return profile("rbf", r2, exp, sqrt) + profile("matern32", 0.25 * r2, exp, sqrt)


def keops_matvec(kernel, x, z, v, lengthscale):
    from pykeops.torch import LazyTensor

    r2 = LazyTensor(x[:, None] / lengthscale).sqdist(LazyTensor(z[None] / lengthscale))
    return profile(kernel, r2) @ v


def product_inputs(data, d, columns=()):
    n = data.size(16_384)
    return data.normal(x=(n, d), z=(n, d), v=(n, *columns), u=n) | {"lengthscale": d**0.5}


@dataclass
class Matvec(Case):
    d: int
    kernel: str = "rbf"
    columns: tuple[int, ...] = ()

    def inputs(self, data):
        return product_inputs(data, self.d, self.columns)

    def oracle(self, p):
        r2 = squared_distances(p.x[:SAMPLE], p.z) / p.lengthscale**2
        return profile(self.kernel, r2, np.exp, np.sqrt) @ p.v

    def time(self, p, clock, product):
        answer = clock(product)[:SAMPLE]
        return {"answer": answer, "Gpairs/s": len(p.x) * len(p.z) / clock.stages[""].warm / 1e9}

    @our_contender
    def ours(self, p, clock):
        kernel = KERNELS[self.kernel](p.lengthscale)
        return self.time(p, clock, lambda: rk.matvec(kernel, p.x, p.z, p.v))

    @contender("torch", "pykeops.torch", compiles=True)
    def keops(self, p, clock):
        return self.time(p, clock, lambda: keops_matvec(self.kernel, p.x, p.z, p.v, p.lengthscale))

    @contender("torch")
    def tiled_torch(self, p, clock):
        rows, columns = (8192, 8192) if p.x.is_cuda else (256, 2048)

        def product():
            x, z = p.x / p.lengthscale, p.z / p.lengthscale
            tiles = [t.split(columns) for t in (z, z.square().sum(1), p.v)]

            def block(x):
                total, x2 = 0, x.square().sum(1, keepdim=True)
                for z, z2, v in zip(*tiles, strict=True):
                    r2 = torch.addmm(z2, x, z.T, alpha=-2).add_(x2).clamp_(min=0)
                    total += profile(self.kernel, r2, torch.exp_, torch.sqrt) @ v
                return total

            return torch.cat([block(part) for part in x.split(rows)])

        return self.time(p, clock, product)


def matvec_gradient():
    """uᵀ K(x, z) v, with its gradient in the kernel, x and z."""

    def form(kernel, x, z, v, u):
        return jnp.sum(u * rk.matvec(kernel, x, z, v))

    return jax.jit(jax.value_and_grad(form, (0, 1, 2)))


class MatvecGradient(Case):
    def inputs(self, data):
        return product_inputs(data, 10)

    def oracle(self, p):
        x, u = p.x[:SAMPLE], p.u[:SAMPLE, None]
        terms = u * rbf(x, p.z, p.lengthscale) * p.v
        return (terms @ p.z - terms.sum(1, keepdims=True) * x) / p.lengthscale**2

    @our_contender
    def ours(self, p, clock):
        gradient, kernel = matvec_gradient(), rk.RBF(p.lengthscale)
        _, (in_kernel, in_x, _) = clock(lambda: gradient(kernel, p.x, p.z, p.v, p.u))
        return {"answer": in_x[:SAMPLE], "in the lengthscale": in_kernel.lengthscale}

    @contender("torch", "pykeops.torch", compiles=True)
    def keops(self, p, clock):
        scale, x, z = (t.requires_grad_() for t in (p.x.new_tensor(p.lengthscale), p.x, p.z))
        in_scale, in_x, _ = clock(
            lambda: torch.autograd.grad(p.u @ keops_matvec("rbf", x, z, p.v, scale), (scale, x, z))
        )
        return {"answer": in_x[:SAMPLE], "in the lengthscale": in_scale}


class MatvecGradientMemory(Case):
    """What the compiler sets aside for the gradient at a million points. Nothing is run."""

    def inputs(self, data):
        return {"n": data.size(1_000_000)}

    @our_contender
    def ours(self, p, clock):
        x, v = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in [(p.n, 8), (p.n,)])
        compiled = clock(
            lambda: matvec_gradient().lower(rk.RBF(), x, x, v, v).compile(), "compile", repeat=False
        )
        memory = compiled.memory_analysis()
        ends = memory.argument_size_in_bytes + memory.output_size_in_bytes
        temporary = memory.temp_size_in_bytes
        return {"temporary GB": temporary / 1e9, "total GB": (temporary + ends) / 1e9}


@dataclass
class Gram(Case):
    d: int

    def inputs(self, data):
        return data.normal(x=(data.size(4000), self.d)) | {"lengthscale": self.d**0.5}

    def oracle(self, p):
        return rbf(p.x[:SAMPLE], p.x, p.lengthscale)

    @our_contender
    def ours(self, p, clock):
        kernel = rk.RBF(p.lengthscale)
        return {"answer": clock(lambda: rk.gram(kernel, p.x))[:SAMPLE]}

    @contender("sklearn.metrics.pairwise")
    def sklearn(self, p, clock):
        from sklearn.metrics.pairwise import rbf_kernel

        return {"answer": clock(lambda: rbf_kernel(p.x, gamma=gamma(p.lengthscale)))[:SAMPLE]}

    @contender("torch", "gpytorch")
    def gpytorch(self, p, clock):
        from gpytorch.kernels import RBFKernel

        kernel = RBFKernel().to(p.x)
        kernel.lengthscale = p.lengthscale
        with torch.no_grad():
            return {"answer": clock(lambda: kernel(p.x).to_dense())[:SAMPLE]}

    @contender("jax", "gpjax")
    def gpjax(self, p, clock):
        from gpjax.kernels import RBF

        kernel = RBF(lengthscale=p.lengthscale)
        gram = jax.jit(lambda x: kernel.cross_covariance(x, x))
        return {"answer": clock(lambda: gram(p.x))[:SAMPLE]}


CASES = [
    *(Matvec(f"matvec/rbf/d{d}", d) for d in (3, 10, 50)),
    *(Matvec(f"matvec/{kernel}", 10, kernel) for kernel in ("matern12", "matern32", "sum")),
    Matvec("matvec/columns", 10, columns=(10,)),
    Matvec("matvec/float64", 10, dtype="float64"),
    MatvecGradient("matvec/gradient/time"),
    MatvecGradientMemory("matvec/gradient/memory"),
    Gram("gram/d8", 8),
    Gram("gram/d100", 100),
    Gram("gram/d784", 784, skip=("gpjax",)),  # Its n² d differences would take 50 GB.
]
