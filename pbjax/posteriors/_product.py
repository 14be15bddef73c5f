"""Several independent posteriors as one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pbjax._numerics.arrays import one_key
from pbjax.posteriors._mixture import Mixture, mixture_kl


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """Independent parts, of any families. A draw is a dictionary of their draws, and their KLs add.

    Attributes:
        parts: A posterior or a prior for each name. `product[name]` is short for `parts[name]`.

    Example:
        >>> from pbjax.posteriors import Categorical, Gaussian
        >>> prior = Product({"slope": Gaussian(0.0), "column": Categorical.uniform(4)})
        >>> sure = Product({"slope": Gaussian(1.0), "column": Categorical(jnp.eye(4)[0] * 50)})
        >>> print(f"{sure.kl(prior):.4f}")
        1.8863
    """

    parts: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.parts[name]

    def sample(self, key: Array) -> dict[str, Any]:
        """One draw of each part."""
        names = self._names()
        keys = jax.random.split(one_key(key), len(names))
        return {name: self[name].sample(own) for name, own in zip(names, keys, strict=True)}

    def log_prob(self, value: Mapping[str, Any]) -> Array:
        """The sum of the parts' log densities."""
        return jnp.asarray(sum(self[name].log_prob(value[name]) for name in self._names()))

    def kl(self, prior: "Product | Mixture") -> Array:
        """KL(self‖prior). A `Mixture` may stand for the whole prior, or for any part of it."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior, batch=False)
        if not isinstance(prior, Product):
            raise TypeError(f"the prior must be a Product, got {type(prior).__name__}")
        if (names := self._names()) != prior._names():
            raise ValueError(f"the prior has the parts {prior._names()}, and the posterior {names}")
        return jnp.asarray(sum(_part_kl(self[name], prior[name]) for name in names))

    def _names(self) -> list[str]:
        """In the order that JAX keeps, so that a key gives the same draw inside `jit`."""
        if not isinstance(self.parts, dict) or not self.parts:
            raise TypeError(f"a Product needs a dictionary of parts, got {self.parts!r:.60}")
        return sorted(self.parts)


def _part_kl(part: Any, prior: Any) -> Array:
    return mixture_kl(part, prior, batch=False) if isinstance(prior, Mixture) else part.kl(prior)
