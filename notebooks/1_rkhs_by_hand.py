# %% [markdown]
# # An RKHS by hand
#
# Feature maps, inner products, the reproducing property, the RBF expansion and the representer
# theorem. Each statement is printed beside the number that it should equal.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from common import BLUE, GREEN, GREY, INK, ORANGE, save

import jaxrkhs as rk

grid = np.linspace(-4, 4, 201, dtype=np.float32)

# %% [markdown]
# ## A feature map gives a kernel
#
# For φ(x) = (1, √2 x, x²), the inner product ⟨φ(x), φ(z)⟩ is (xz + 1)².


# %%
def phi(x):
    return jnp.array([1.0, 2**0.5 * x, x**2])


from_features, polynomial = rk.Mapped(rk.Linear(), phi)(2.0, 3.0), rk.Polynomial(2)(2.0, 3.0)
print(f"⟨φ(2), φ(3)⟩ = {from_features:.4f}   (2·3 + 1)² = {polynomial:.4f}")

# %% [markdown]
# ## Functions, inner products and the reproducing property
#
# The space is spanned by the representers k(x, ·). For f = Σ αᵢ k(cᵢ, ·), ⟨f, f⟩ is αᵀKα, and the
# inner product with a representer evaluates f.

# %%
kernel = rk.RBF(1.0)
centers = np.float32([-2.6, -1.2, 0.3, 1.2, 2.8])
alpha = np.float32([0.9, -1.1, 1.6, -0.7, 0.8])
f = rk.Function(kernel, centers, alpha)

square, by_matrix = rk.inner(f, f), alpha @ np.asarray(rk.gram(kernel, centers)) @ alpha
reproduced, value = rk.inner(f, rk.representer(kernel, 0.7)), f(0.7)
print(f"⟨f, f⟩ = {square:.4f}   αᵀKα = {by_matrix:.4f}")
print(f"⟨f, k(0.7, ·)⟩ = {reproduced:.4f}   f(0.7) = {value:.4f}")

# %% [markdown]
# ## The features of the RBF kernel
#
# There are infinitely many: φₜ(x) = exp(−x²/2) xᵗ / √t!. In them f is Σ wₜ φₜ, with the weights
# w = Σ αᵢ φ(cᵢ), and its norm is the ordinary length of w.

# %%
features = jax.jit(jax.vmap(lambda x: rk.rbf_features(x, 40)))
on_grid, w = np.asarray(features(grid)), alpha @ np.asarray(features(centers))
print(f"‖w‖² = {w @ w:.4f}   ‖f‖² = {square:.4f}")

# %% [markdown]
# ## The representer theorem
#
# Take any points x. Then f splits into a part in the span of their representers and an orthogonal
# rest, which is zero at every xᵢ. Dropping the rest keeps the fit and lowers the norm. So whatever
# minimises a risk on x plus an increasing function of ‖f‖ has no rest.

# %%
x = np.float32([-3.0, -2.0, 0.0, 2.0, 3.6])
part = rk.project(f, x)
rest = f - part
squares = rk.squared_norm(part), rk.squared_norm(rest)
print(f"The rest at x: at most {np.abs(np.asarray(rest(x))).max():.0e}")
print(f"‖part‖² + ‖rest‖² = {squares[0]:.4f} + {squares[1]:.4f}   ‖f‖² = {square:.4f}")

# %%
figure, ((bumps, basis), (series, split)) = plt.subplots(2, 2, figsize=(10, 6), sharex=True)
values = np.asarray(f(grid))

bumps.plot(grid, np.asarray(rk.gram(kernel, grid, centers)) * alpha[None], color=BLUE, alpha=0.35)
bumps.plot(grid, values, color=INK, lw=2.4, label="f")
bumps.plot(centers, alpha, "o", color=BLUE, label="αᵢ k(cᵢ, ·)")
bumps.set_title("A function is a sum of representers")

for t, color in enumerate(plt.cm.viridis(np.linspace(0, 0.85, 5))):
    basis.plot(grid, on_grid[:, t], color=color, label=f"t = {t}")
basis.set_title("The first features φₜ of the RBF kernel")

series.plot(grid, values, color=INK, lw=2.4, label="f")
for terms, color in ((3, GREEN), (7, ORANGE), (12, BLUE)):
    series.plot(grid, on_grid[:, :terms] @ w[:terms], "--", color=color, label=f"{terms} features")
series.set(title="The same function, as a series in the features", xlabel="x")

split.axhline(0, color=GREY, lw=0.8)
split.plot(grid, values, color=INK, lw=2.4, label="f")
split.plot(grid, part(grid), color=BLUE, label="part in the span")
split.plot(grid, rest(grid), color=ORANGE, label="orthogonal rest")
split.plot(x, f(x), "o", color=BLUE)
split.plot(x, rest(x), "o", color=ORANGE)
split.set(title="The rest is zero at the data", xlabel="x")

for axis in figure.axes:
    axis.margins(y=0.2)
    axis.legend(loc="lower center", ncols=5, columnspacing=1.2, handlelength=1.6)
save(figure, "rkhs_by_hand")
