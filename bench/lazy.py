"""Libraries that load on first use, so that a process holds only its own contender's."""

from importlib import import_module


class Lazy:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        value = getattr(import_module(self._module), name)
        setattr(self, name, value)
        return value


eqx = Lazy("equinox")
jax = Lazy("jax")
jnp = Lazy("jax.numpy")
optax = Lazy("optax")
rk = Lazy("jaxrkhs")
torch = Lazy("torch")
