"""`Ensemble`: a posterior on stored hypotheses, as a sampler leaves them."""

import dataclasses
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics import trees
from pbjax._numerics.arrays import is_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Stored hypotheses with their importance weights, of which one is drawn for each prediction.

    Attributes:
        hypotheses: A pytree like one hypothesis, whose arrays have an entry for each.
        log_weights: Each one's log importance weight against the prior.
        logits: The log probability with which each is drawn.
    """

    hypotheses: Any
    log_weights: Any
    logits: Any

    @classmethod
    def of(cls, members: list[Any], log_weights: np.ndarray, logits: np.ndarray) -> Self:
        """Stack a list of hypotheses of one shape."""
        leaves, layouts = zip(*map(trees.flatten, members), strict=True)
        stacks = [np.stack(xs) if _is_array(xs[0]) else xs[0] for xs in zip(*leaves, strict=True)]
        return cls(layouts[0].build(stacks), log_weights, logits)

    def members(self) -> list[Any]:
        """List copies of the hypotheses. Raise unless each has a weight that is a number."""
        shape, arrays = np.shape(self.log_weights), jax.tree.leaves(self.hypotheses)
        shapes = [x.shape for x in filter(_is_array, arrays)]
        if len(shape) != 1 or not shape[0] or {x[:1] for x in shapes} != {shape}:
            raise ValueError(
                f"log_weights and each array of the hypotheses need an entry for each draw, but "
                f"their shapes are {shape} and {shapes}"
            )
        if not np.all(np.asarray(self.log_weights) < np.inf):
            raise ValueError("log_weights must be numbers, or −∞ for a weight of 0")
        copies = trees.mapped(np.array, self.hypotheses, where=_is_array)
        return [
            trees.mapped(itemgetter((k, ...)), copies, where=_is_array) for k in range(shape[0])
        ]

    def sample(self, key: Array) -> Any:
        """Draw one of the hypotheses."""
        return self._member(jax.random.categorical(key, jnp.asarray(self.logits)))

    def each(self, function: Callable[[Any, Any], Array], row: Any) -> Array:
        """Stack `function(hypothesis, row)` for all of the hypotheses, such as their scores."""
        return jax.vmap(lambda k: function(self._member(k), row))(jnp.arange(len(self.logits)))

    def _member(self, number: Array) -> Any:
        return trees.mapped(lambda x: jnp.asarray(x)[number], self.hypotheses, where=_is_array)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray) and not is_key(leaf)
