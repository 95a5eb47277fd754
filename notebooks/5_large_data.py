# %% [markdown]
# # Large data
#
# Centres, mini-batches, checkpoints and sharding. Nothing here holds a matrix with a row for each
# point and a column for each centre.

# %%
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import BLUE, GREY, INK, ORANGE, SMALL, save
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrkhs as rk

# Four CPU devices stand in for accelerators. Set this before JAX computes anything.
jax.config.update("jax_num_cpu_devices", 4)

n, m = (800, 20) if SMALL else (200_000, 300)
random = np.random.default_rng(0)


def truth(x):
    radius, angle = np.hypot(x[:, 0], x[:, 1]), np.arctan2(x[:, 1], x[:, 0])
    return np.tanh(2 * radius**2) * np.sin(3 * radius - 2 * angle)


x = random.uniform(-3, 3, (n, 2)).astype(np.float32)
y = truth(x) + 0.5 * random.standard_normal(n, np.float32)
grid = np.float32(np.mgrid[-3:3:150j, -3:3:150j].reshape(2, -1).T)

# %% [markdown]
# ## Centres
#
# `centers=` restricts f to the span of m points. Every row still counts, and a pass over the data
# costs n·m kernel values in place of n². `select_centers` spreads them out.

# %%
kernel, reg = rk.RBF(0.45), 1.0
centers = rk.select_centers(kernel, x, m, key=jax.random.key(0))
direct = rk.ridge(kernel, x, y, reg, centers=centers)
surface = np.asarray(direct.predict(grid))
error = np.sqrt(np.mean((surface - truth(grid)) ** 2))
print(f"{n:,} rows on {m} centres: {direct.steps} steps, RMS error {error:.3f} under noise of 0.5")

# %% [markdown]
# ## Mini-batches, a checkpoint, and the way on from it
#
# `Descent` steps on batches of rows, and `tol=0` makes it take exactly `max_steps` of them. The
# saved `Solution` holds the optimiser's state and the place in the batch order.

# %%
batches, passes = 20, 4


def train(passes, init=None):
    solver, steps = rk.Descent(batch_size=n // batches), passes * batches
    return rk.ridge(
        kernel, x, y, reg, centers=centers, solver=solver, init=init, tol=0, max_steps=steps
    )


first = train(passes)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "checkpoint.npz"
    rk.save(path, first)
    resumed = train(passes, init=rk.load(path))
unbroken = train(2 * passes)
apart = np.abs(np.asarray(resumed.predict(grid)) - np.asarray(unbroken.predict(grid))).max()
print(f"The resumed and the unbroken run differ by at most {apart:.0e}.")

# %% [markdown]
# ## Sharding
#
# Put the rows on a mesh, and make the same call. Each device works on the rows that it holds.

# %%
rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), P("rows"))
sharded = rk.ridge(kernel, jax.device_put(x, rows), jax.device_put(y, rows), reg, centers=centers)
apart = np.abs(np.asarray(sharded.predict(grid)) - surface).max()
print(f"On {jax.device_count()} devices the predictions differ by at most {apart:.0e}.")

# %%
figure, (data, fitted, curve) = plt.subplots(1, 3, figsize=(12, 3.8), width_ratios=(1, 1, 1.3))
colours = {"cmap": "RdBu_r", "vmin": -1.4, "vmax": 1.4}
data.scatter(*x[:3000].T, c=y[:3000], s=7, lw=0, **colours)
data.set(title=f"A sample of the {n:,} noisy rows", aspect=1, xlim=(-3, 3), ylim=(-3, 3))
fitted.imshow(surface.reshape(150, 150).T, extent=(-3, 3, -3, 3), origin="lower", **colours)
fitted.plot(*np.asarray(centers).T, ".", color=INK, ms=2.5)
fitted.set_title(f"The fit, and its {m} centres")

# A history has J for each pass, as its batches saw it, and then the final J.
early, late, whole = (
    np.asarray(run.history)[:-1] / float(direct.objective) - 1 for run in (first, resumed, unbroken)
)
count = np.arange(1, 2 * passes + 1)
curve.semilogy(count, whole, color=GREY, lw=1.2, label="unbroken")
curve.semilogy(count[:passes], early, "o", color=BLUE, label="before the checkpoint")
curve.semilogy(count[passes:], late, "o", color=ORANGE, label="resumed from the file")
curve.set(title="Mini-batch descent", xlabel="pass over the data", ylabel="J / J* − 1")
curve.legend()
save(figure, "large_data")
