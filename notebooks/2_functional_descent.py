# %% [markdown]
# # Functional gradient descent
#
# The gradient of a functional L is itself a function: the ∇L with L[f + εg] ≈ L[f] + ε⟨∇L, g⟩.
# Descent is f ← f − η∇L.

# %%
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from common import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, SMALL, save

import jaxrkhs as rk

random = np.random.default_rng(0)
grid = np.linspace(-3, 3, 200, dtype=np.float32)


def truth(x):
    return np.sin(2 * x) + 0.5 * np.sin(5 * x)


def sample(n):
    x = random.uniform(-3, 3, n).astype(np.float32)
    return x, truth(x) + 0.15 * random.standard_normal(n, np.float32)


x, y = sample(120)
kernel, reg = rk.RBF(0.5), 0.01
zero = rk.Function(kernel, x, np.zeros_like(y))
closed_form = rk.ridge(kernel, x, y, reg)

# %% [markdown]
# ## The function as it moves
#
# The broad shape comes first, and the detail last. A step of 1 / λmax(K + reg·I) is always safe.


# %%
def functional(f):
    return jnp.sum((f(x) - y) ** 2) / 2 + reg / 2 * rk.squared_norm(f)


gram = np.asarray(rk.gram(kernel, x), np.float64)
largest = float(np.linalg.eigvalsh(gram)[-1])
eta, steps = 1 / (largest + reg), 10 if SMALL else 300

f, snapshots = zero, {}
for step in range(1, steps + 1):
    f = f - eta * rk.grad(functional)(f)
    if step in (1, 3, 10, 30, 300):
        snapshots[step] = f(grid)

# %% [markdown]
# ## Four ways down
#
# `descend` with `optax.sgd` is that loop, compiled; with no optimizer it chooses conjugate
# directions. The ordinary gradient in the coefficients α is K times the functional one, which
# squares the spread of the eigenvalues. `Descent` does the opposite, and flattens the largest of
# them, which on so few rows is all that matter.

# %%
alpha, in_coefficients = np.zeros(len(x)), []
for _ in range(steps + 1):
    values = gram @ alpha
    in_coefficients.append(np.sum((values - y) ** 2) / 2 + reg / 2 * alpha @ values)
    alpha -= eta / largest * gram @ (values - y + reg * alpha)

plain = rk.descend(functional, zero, optax.sgd(eta), tol=0, max_steps=steps)
conjugate = rk.descend(functional, zero)
preconditioned = rk.ridge(kernel, x, y, reg, solver=rk.Descent())
histories = {
    "gradient in α": in_coefficients,
    "functional gradient": plain.history,
    "conjugate directions": conjugate.history,
    "preconditioned": preconditioned.history,
}
best = float(closed_form.objective)
print(f"{'closed form':22} L = {best:.4f}")
for name, history in histories.items():
    print(f"{name:22} L = {np.asarray(history)[-1]:.4f} after {len(history) - 1} steps")

# %%
figure, (moving, race) = plt.subplots(1, 2, figsize=(10.5, 3.8), width_ratios=(1.25, 1))
moving.plot(x, y, ".", color=GREY, ms=4)
shades = plt.cm.Blues(np.linspace(0.3, 0.95, len(snapshots)))
for (step, values), color in zip(snapshots.items(), shades, strict=True):
    moving.plot(grid, values, color=color, label=f"step {step}")
moving.plot(grid, closed_form.predict(grid), "--", color=ORANGE, label="closed form")
moving.set(title="f ← f − η∇L", xlabel="x", ylabel="f(x)", ylim=(-1.9, 2.5))
moving.legend(ncols=3, loc="upper center")

for (name, history), color in zip(histories.items(), (GREY, BLUE, GREEN, PURPLE), strict=True):
    race.plot(np.asarray(history) / best - 1, color=color, label=name)
race.set_xscale("symlog", linthresh=1, linscale=0.3)
race.set(xlim=(0, steps), yscale="log", ylim=(1e-5, 2e3), xlabel="step", ylabel="L / L* − 1")
race.set_title("Distance from the closed form's objective")
race.legend(ncols=2, loc="upper right", columnspacing=1, handlelength=1.4)
save(figure, "functional_descent")

# %% [markdown]
# ## An online learner that stays small
#
# Each gradient brings the points of its batch as new centres, so f would grow without end.
# `project` puts it back on a fixed few.


# %%
def batch_risk(f, x, y):
    return jnp.mean((f(x) - y) ** 2) / 2


centers, batch = np.linspace(-3.2, 3.2, 20, dtype=np.float32), 10
learner, errors = rk.Function(kernel, centers, np.zeros_like(centers)), []
for step in range(steps):
    gradient = rk.grad(batch_risk)(learner, *sample(batch))
    learner = rk.project(learner - 3 / (1 + step / 100) * gradient, centers)
    errors.append(np.sqrt(np.mean((np.asarray(learner(grid)) - truth(grid)) ** 2)))
print(f"{batch * steps} points, {len(learner.centers)} centres, RMS error {errors[-1]:.3f}")

# %%
figure, (final, curve) = plt.subplots(1, 2, figsize=(10.5, 3.2), width_ratios=(1.25, 1))
final.plot(grid, learner(grid), color=BLUE, lw=2.4, label="learner")
final.plot(grid, truth(grid), "--", color=INK, lw=1.2, label="truth")
final.plot(centers, np.full(len(centers), -1.8), "^", color=ORANGE, label="centres")
final.set(title=f"{batch * steps} points in {len(centers)} centres", xlabel="x", ylim=(-2, 2.2))
final.legend(ncols=3, loc="upper center")
curve.plot(batch * np.arange(1, steps + 1), errors)
curve.set(title="RMS error against the truth", xlabel="points seen", ylim=0)
save(figure, "online_learner")
