"""L-BFGS's estimate of the inverse Hessian, applied by a few matrix products.

Each of the usual two walks through the remembered steps solves a triangular system in their
products (Byrd, Nocedal and Schnabel, 1994). Here that triangle's inverse is kept up to date.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pbjax._numerics.looping import computed_once

MEMORY = 10  # steps


class Curvature(NamedTuple):
    """The latest steps, with the changes of the gradient along them. A free place holds zeros.

    Attributes:
        inverse: Of the matrix of move·change, in which no move is newer than the change.
        products: The diagonal of that matrix.
        scale: The inverse curvature along the newest step, or 0 before the first.
        count: The steps remembered so far.
    """

    moves: Array
    changes: Array
    inverse: Array
    products: Array
    scale: Array
    count: Array  # type: ignore[assignment]

    @classmethod
    def unknown(cls, like: Array) -> Self:
        """For vectors like this one."""
        shapes = (MEMORY, len(like)), (MEMORY, len(like)), (MEMORY, MEMORY), (MEMORY,), ()
        moves, changes, inverse, products, scale = (jnp.zeros(s, like.dtype) for s in shapes)
        return cls(moves, changes, inverse, products, scale, jnp.zeros((), jnp.int32))

    def after(self, move: Array, change: Array, is_made: Array) -> "Curvature":
        """With this step in place of the oldest, if it is made and the gradient grew along it."""
        product = _dot(move, change)
        scale = product / _dot(change, change)
        is_kept = computed_once(is_made & (scale > 0) & jnp.isfinite(scale + 1 / product))
        new = is_kept & (jnp.arange(MEMORY) == self.count % MEMORY)
        # The oldest step's row and column drop out of a triangle's inverse as they stand.
        older = jnp.where(new | new[:, None], 0, self.inverse)
        column = (new - _dot(older, _dot(self.moves, change))) / product
        return Curvature(
            jnp.where(new[:, None], move, self.moves),
            jnp.where(new[:, None], change, self.changes),
            jnp.where(new, column[:, None], older),
            jnp.where(new, product, self.products),
            jnp.where(is_kept, scale, self.scale),
            self.count + is_kept,
        )

    def uphill(self, gradient: Array) -> Array:
        """The gradient times the estimated inverse Hessian, or zeros before the first step."""
        first = _dot(self.inverse, _dot(self.moves, gradient))
        rest = self.scale * (gradient - _dot(first, self.changes))
        second = _dot(self.products * first - _dot(self.changes, rest), self.inverse)
        return rest + _dot(second, self.moves)


def _dot(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision="highest")
