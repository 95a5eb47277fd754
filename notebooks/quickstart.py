# %% [markdown]
# # Quickstart: handwritten digits by functional gradient descent
#
# Write the objective as a function of f, descend on it, and compare with the closed form.

# %%
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from common import BLUE, ORANGE, SMALL, save
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxrkhs as rk

images, labels = load_digits(return_X_y=True)
x, x_test, labels, labels_test = train_test_split(
    images / 16, labels, train_size=150 if SMALL else 1300, random_state=0
)
y = np.eye(10)[labels]  # f has one output for each digit.

# %% [markdown]
# The functional is L[f] = Σᵢ ‖f(xᵢ) − yᵢ‖² + (λ/2) ‖f‖². Its minimiser is `ridge` at reg = λ/2.

# %%
kernel, lam = rk.RBF(lengthscale=2.0), 0.2


def functional(f):
    return jnp.sum((f(x) - y) ** 2) + lam / 2 * rk.squared_norm(f)


descended = rk.descend(functional, rk.Function(kernel, x, np.zeros_like(y)))
closed_form = rk.ridge(kernel, x, y, reg=lam / 2)

distance = rk.norm(descended.function - closed_form.function) / rk.norm(closed_form.function)
guesses = np.argmax(np.asarray(descended.predict(x_test)), axis=1)
wrong = guesses != labels_test
print(f"Descent took {descended.steps} steps on {len(x)} images.")
print(f"Distance to the closed form, ‖f − f*‖ / ‖f*‖: {distance:.1e}")
print(f"Test error: {wrong.mean():.1%} ({wrong.sum()} of {len(wrong)} images)")

# %%
figure = plt.figure(figsize=(10, 3.4))
left, right = figure.subfigures(1, 2)
axis = left.subplots()
axis.semilogy(descended.history, label="functional gradient descent")
axis.axhline(2 * float(closed_form.objective), color=ORANGE, ls="--", label="closed form")
axis.set(xlabel="step", ylabel="L[f]")
axis.legend()
left.suptitle("Descent reaches the closed form", fontsize=11)

mistakes_first = np.argsort(~wrong, kind="stable")
for axis, i in zip(right.subplots(3, 6).flat, mistakes_first, strict=False):
    axis.imshow(x_test[i].reshape(8, 8), cmap="gray_r")
    title = f"{guesses[i]}, not {labels_test[i]}" if wrong[i] else guesses[i]
    axis.set_title(title, color=ORANGE if wrong[i] else BLUE, loc="center", fontsize=10, pad=2)
    axis.axis("off")
right.suptitle(f"Test images, mistakes first ({wrong.sum()} of {len(wrong)})", fontsize=11)
save(figure, "quickstart")
