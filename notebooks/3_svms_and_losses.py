# %% [markdown]
# # SVMs and your own loss
#
# Every fit minimises Σᵢ loss(f(xᵢ) + b, yᵢ) + (reg / 2) ‖f‖². Losses with a corner have their own
# verbs, `svm` and `svr`, where C = 1 / reg. `fit` takes any smooth convex loss.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from common import BLUE, GREY, INK, ORANGE, SMALL, save
from sklearn.datasets import make_moons

import jaxrkhs as rk

n = 60 if SMALL else 300

# %% [markdown]
# ## The hinge
#
# Only the rows on or inside the margin have a coefficient. They are the centres of the result.

# %%
points, classes = make_moons(n, noise=0.2, random_state=0)
labels = 2 * classes - 1
machine = rk.svm(rk.RBF(0.6), points, labels, C=5.0, intercept=True)
support = np.asarray(machine.function.centers)
print(f"svm: {len(support)} support vectors of {n}; duality gap {machine.error:.0e} of J")

# %% [markdown]
# ## The tube
#
# `svr` charges nothing for an error below epsilon, and only linearly beyond, so outliers hardly
# move it.

# %%
random = np.random.default_rng(1)
x, grid = np.sort(random.uniform(0, 6, n)), np.linspace(0, 6, n)
kernel, epsilon = rk.RBF(0.8), 0.25
spoiled = np.sin(1.5 * x) + 0.12 * random.normal(size=n)
spoiled[::12] += random.normal(0, 1.5, len(spoiled[::12]))
tube = rk.svr(kernel, x, spoiled, C=2.0, epsilon=epsilon, intercept=True)
middle = np.asarray(tube.predict(grid))
print(f"svr: RMS error {np.sqrt(np.mean((middle - np.sin(1.5 * grid)) ** 2)):.3f} despite outliers")

# %% [markdown]
# ## Your own loss
#
# A loss is a function of one row's prediction and target. This is the pinball loss with its corner
# rounded, whose minimiser is near the quantile τ. A new τ does not compile again.


# %%
def pinball(tau, width=0.03):
    def loss(prediction, target):
        over = prediction - target
        return width * jax.nn.softplus(over / width) - tau * over

    return loss


y = np.sin(1.5 * x) + (0.1 + 0.1 * x) * random.normal(size=n)
quantiles = {tau: rk.fit(kernel, x, y, pinball(tau), reg=0.3) for tau in (0.1, 0.5, 0.9)}
below = {tau: np.mean(y < np.asarray(fit.predict(x))) for tau, fit in quantiles.items()}
for tau, fit in quantiles.items():
    print(f"τ = {tau}: {below[tau]:.0%} of the rows lie below, after {fit.steps} Newton steps")

# %%
figure, (margin, robust, band) = plt.subplots(1, 3, figsize=(12, 3.8))
plane = np.stack(np.meshgrid(np.linspace(-1.7, 2.7, 120), np.linspace(-1.2, 1.7, 120)), axis=-1)
score = np.asarray(machine.predict(plane.reshape(-1, 2))).reshape(120, 120)
margin.contourf(*plane.T, score.T, [-99, -1, 1, 99], colors=[BLUE, "white", ORANGE], alpha=0.12)
margin.contour(*plane.T, score.T, [-1, 0, 1], colors=INK, linewidths=[0.5, 1.6, 0.5])
margin.scatter(*points.T, c=np.where(labels > 0, ORANGE, BLUE), s=9)
margin.scatter(*support.T, s=48, facecolors="none", edgecolors=INK, linewidths=0.7)
margin.set_title(f"svm: {len(support)} support vectors, circled")

robust.plot(x, spoiled, ".", color=GREY, ms=5)
robust.fill_between(grid, middle - epsilon, middle + epsilon, color=BLUE, alpha=0.18, lw=0)
robust.plot(grid, middle, color=BLUE)
robust.set_title("svr: the tube, among outliers")

low, median, high = (fit.predict(grid) for fit in quantiles.values())
band.plot(x, y, ".", color=GREY, ms=5)
band.fill_between(grid, low, high, color=ORANGE, alpha=0.22, lw=0, label="10% to 90%")
band.plot(grid, median, color=ORANGE, label="median")
band.set_title("fit: quantiles from your own loss")
band.legend(loc="upper left")
save(figure, "svms_and_losses")
