# %% [markdown]
# # Learning a kernel
#
# A kernel is a pytree of its parameters, so any criterion has a gradient in it.

# %%
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from common import BLUE, GREEN, GREY, INK, SMALL, save

import jaxrkhs as rk

random = np.random.default_rng(0)
n, steps = (60, 10) if SMALL else (200, 400)

# %% [markdown]
# ## A composite kernel, with error bars
#
# A slow trend, plus a season that may change its shape. `tune` maximises the marginal likelihood,
# for which `reg` is the variance of the noise. We know the period, so it stays frozen.


# %%
def truth(t):
    season = np.sin(2 * np.pi * t) + 0.06 * t * np.cos(4 * np.pi * t)
    return 0.25 * t - 1.2 + 0.5 * np.sin(0.7 * t) + 0.6 * season


t, future = np.sort(random.uniform(0, 10, n)), np.linspace(0, 14, 500)
y = truth(t) + 0.15 * random.normal(size=n)

trend, season = 1.0 * rk.RBF(3.0), 1.0 * (rk.Periodic(period=1.0) * rk.RBF(10.0))
tuned = rk.tune(
    trend + season,
    t,
    y,
    reg=0.1,
    criterion="likelihood",
    max_steps=20 if SMALL else None,
    frozen=lambda kernel: kernel.right.kernel.left.period,
)
noise = float(tuned.reg) ** 0.5
print(f"The noise is {noise:.3f}, for a true 0.15.")

# %% [markdown]
# The posterior mean of a Gaussian process is the ridge fit, with the coefficients (K + reg·I)⁻¹ y.
# One `factor` gives both those and the variance.

# %%
posterior = rk.factor(tuned.kernel, t, tuned.reg)
mean = np.asarray(rk.Function(tuned.kernel, t, posterior.solve(y))(future))
bar = 2 * np.sqrt(np.asarray(posterior.variance(future)))
print(f"The error bars hold {np.mean(np.abs(mean - truth(future)) < bar):.0%} of the truth.")

# %% [markdown]
# ## A deep kernel
#
# No one lengthscale suits a function with jumps. So let a network φ move the points first, in
# k(x, z) = RBF(φ(x), φ(z)). `tune` would train it too; here is the loop in the open.
# `unconstrain` puts the lengthscale in log space.

# %%
x, grid = np.sort(random.uniform(-3, 3, n)), np.linspace(-3, 3, 500)
jumps = np.where(np.abs(x) < 1.2, 1.0, -0.6) + 0.15 * x + 0.08 * random.normal(size=n)

network = eqx.nn.MLP("scalar", 2, 32, depth=2, activation=jnp.tanh, key=jax.random.key(0))
start, reg, adam = rk.Mapped(rk.RBF(3.0), network), 0.03, optax.adam(0.03)


def criterion(free):
    return -rk.log_marginal_likelihood(rk.constrain(free), x, jumps, reg)


@jax.jit
def train(free):
    def update(carry, _):
        free, state = carry
        value, gradient = jax.value_and_grad(criterion)(free)
        change, state = adam.update(gradient, state)
        return (optax.apply_updates(free, change), state), value

    (free, _), history = jax.lax.scan(update, (free, adam.init(free)), length=steps)
    return rk.constrain(free), history


deep, history = train(rk.unconstrain(start))
first, *_, last = history.tolist()
print(f"The log likelihood rose from {-first:.0f} to {-last:.0f}.")
trained = rk.ridge(deep, x, jumps, reg)

# %%
figure, axes = plt.subplot_mosaic("AA;BC", figsize=(10, 6.4))
series, fits, similar = axes.values()
series.plot(t, y, ".", color=GREY, ms=5, label="data")
series.fill_between(future, mean - bar, mean + bar, color=BLUE, alpha=0.18, lw=0, label="± 2σ")
series.plot(future, mean, color=BLUE, label="posterior mean")
series.plot(future, truth(future), "--", color=INK, lw=0.9, label="truth")
series.set(title="Trend + season: the error bars open where the data end", xlabel="t")
series.legend(ncols=4, loc="upper left")

fits.plot(x, jumps, ".", color=GREY, ms=5)
fits.plot(grid, trained.predict(grid), color=GREEN)
fits.set(title="A deep kernel learns where the jumps are", xlabel="x")

similar.imshow(rk.gram(deep, grid), extent=(-3, 3, -3, 3), origin="lower", cmap="Greens")
similar.set(title="Its k(x, z) has a block for each piece", xlabel="x", ylabel="z", aspect="auto")
save(figure, "learning_a_kernel")
