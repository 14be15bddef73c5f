"""Which leaves of a mean are random, and how the other fields of a distribution line up with it."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, Self, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from pbjax._numerics import trees
from pbjax._numerics.arrays import check_arguments, floats, is_key, poison
from pbjax._numerics.checks import POSITIVE

Family = TypeVar("Family", bound=type)


class RandomCoordinates:
    """The leaves of a pytree that a distribution with that mean draws at random.

    Floating-point leaves are random, and a weight that appears in several places counts once. All
    other leaves stay fixed. The exception is a mean such as `[0, 1]` or `[0, 1.5]`, which has no
    floating-point leaf, or only Python integers beside them. All of its leaves are random, so that
    a missing decimal point cannot remove a weight from the KL.

    Args:
        mean: A pytree, which may be a whole model.
        owner: What error messages call `mean`.

    Attributes:
        are_random: Whether each distinct leaf of the mean is random.

    Example:
        >>> RandomCoordinates({"w": jnp.zeros((2, 3)), "mask": jnp.ones(3, bool)}).size
        6
    """

    def __init__(self, mean: Any, *, owner: str = "the posterior's mean") -> None:
        self._owner = owner
        self._mean, (self._leaves, self._layout) = mean, trees.flatten(mean)
        self.are_random = floating = self._layout.are_floating(self._leaves)
        pairs = zip(self._leaves, floating, strict=True)
        if not any(floating) or all(is_float or _is_python_int(x) for x, is_float in pairs):
            self.are_random = [True] * len(floating)

    @classmethod
    def of_value(cls, value: Any, mean: Any) -> Self:
        """The random leaves of `mean`, or of `value` if `mean` must be broadcast to its shapes."""
        shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (value, mean)]
        return (
            cls(mean, owner="the mean") if shapes[0] == shapes[1] else cls(value, owner="the value")
        )

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each random leaf."""
        return [*map(jnp.shape, self._random(self._leaves))]

    @property
    def size(self) -> int:
        """The number of random coordinates."""
        return sum(map(math.prod, self.shapes))

    def entries(self, tree: Any, name: str) -> list[Any]:
        """List what `tree` holds at the mean's random leaves. Error messages call it `name`."""
        return self._random(self._entries(tree, name))

    def read(
        self, tree: Any, name: str, *, convert: Callable[[Any], Array] = lambda x: floats(x)[0]
    ) -> list[Array]:
        """List the arrays of `tree` at the mean's random leaves, broadcast to their shapes.

        Args:
            tree: A pytree like the mean, or one number for all coordinates.
            name: What error messages call `tree`.
            convert: Turns each entry into an array, by default of floats.
        """
        if not jax.tree_util.all_leaves(entries := self.entries(tree, name)):
            raise self._mismatch(tree, name)
        arrays, shapes = [*map(convert, entries)], self.shapes
        try:
            return [jnp.broadcast_to(a, shape) for a, shape in zip(arrays, shapes, strict=True)]
        except (TypeError, ValueError):
            given = [a.shape for a in arrays]
            raise ValueError(f"{name} has shapes {given}, but {self._owner} has {shapes}") from None

    def vector(self, tree: Any, name: str) -> Array:
        """The values of `tree` at all random coordinates, as one vector."""
        return ravel_pytree(self.read(tree, name))[0]

    def split(self, vector: Array) -> list[Array]:
        """Cut a vector over the coordinates into one array for each random leaf."""
        parts = jnp.split(vector, np.cumsum([*map(math.prod, self.shapes)])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def matrix(self, matrix: ArrayLike, name: str, shape: tuple[int | None, ...]) -> Array:
        """Convert `matrix` to floats, and check its shape. None in `shape` allows any length."""
        (array,) = floats(matrix)
        wanted = f"{name} must fit the {self.size} random coordinates of {self._owner}"
        chex.assert_shape(array, shape, custom_message=wanted, exception_type=ValueError)
        return array

    def tree(self, values: list[Array], *, fixed: bool = True) -> Any:
        """A pytree like the mean, with `values` as its random leaves.

        The other leaves are the mean's own, or None if `fixed` is false.
        """
        source, pairs = iter(values), zip(self._leaves, self.are_random, strict=True)
        return self._layout.build(
            [next(source) if is_random else leaf if fixed else None for leaf, is_random in pairs]
        )

    def fixed_kl(self, prior_mean: Any) -> Array | float:
        """The KL of the fixed leaves, such as masks: 0 if the prior has the same, otherwise ∞.

        Raises:
            ValueError: If the prior has no value for a leaf that may have been learned.
        """
        same, entries = [], self._entries(prior_mean, "mean")
        for k, (own, other) in enumerate(zip(self._leaves, entries, strict=True)):
            if self.are_random[k] or k in self._layout.settings:
                continue
            name = self._layout.distinct(trees.paths(self._mean))[k]
            if not is_learnable(own, name):
                continue
            if other is None or _is_one_number(prior_mean):
                raise ValueError(
                    f"the leaf {name!r} of {self._owner} is not floating-point, so no KL pays for "
                    "it. If it is a weight, convert it to floats. If it owes nothing to the rows, "
                    "put the same in the prior's mean, or let the loss close over it"
                )
            same.append(jnp.array_equal(own, other))
        return jnp.where(jnp.all(jnp.array(same)), 0.0, jnp.inf) if same else 0.0

    def _entries(self, tree: Any, name: str) -> list[Any]:
        tree = trees.with_arrays(tree)
        if _is_one_number(tree):
            return [tree] * len(self._leaves)
        try:
            return self._layout.distinct(self._layout.structure.flatten_up_to(tree))
        except (TypeError, ValueError):
            raise self._mismatch(tree, name) from None

    def _random(self, entries: list[Any]) -> list[Any]:
        return [x for x, is_random in zip(entries, self.are_random, strict=True) if is_random]

    def _mismatch(self, tree: Any, name: str) -> ValueError:
        return ValueError(
            f"{name} must be one number or match {self._owner}: "
            f"got {jax.tree.structure(tree)}, expected {self._layout.structure}"
        )


def checked_log(name: str, value: ArrayLike) -> Array:
    """Check that the argument `name` is positive, and return its logarithm."""
    (array,), valid = check_arguments(**{name: (value, POSITIVE)})
    return poison(jnp.log(array), valid)


def _is_one_number(tree: Any) -> bool:
    return jax.tree_util.all_leaves([tree]) and np.ndim(tree) == 0


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_python_int(leaf: Any) -> bool:
    """Whether a leaf is a Python integer, or the weakly typed array that `jit` makes of one."""
    if not _is_array(leaf):
        return type(leaf) is int
    return jnp.issubdtype(leaf.dtype, jnp.integer) and jax.typeof(leaf).weak_type


def is_learnable(leaf: Any, path: str = "key") -> bool:
    """Whether a leaf that is not floating-point could still have been learned from data.

    Indices, masks and quantised weights could, so the prior must hold the same values. Single
    booleans are taken for settings, and random keys and their counters for state.

    Args:
        leaf: A leaf of a model.
        path: The leaf's name in the model. One or two uint32 numbers count as a key or a counter
            only if it contains "key", "rng", "seed" or "count".
    """
    if not _is_array(leaf) or is_key(leaf):
        return isinstance(leaf, numbers.Number) and not isinstance(leaf, bool)
    is_flag = leaf.dtype == bool and not leaf.ndim
    is_raw = leaf.dtype == np.uint32 and leaf.shape in ((), (2,))
    return not is_flag and not (is_raw and re.search("key|rng|seed|count", path.lower()))


def register_family(family: Family) -> Family:
    """Register a dataclass whose first field is `mean` as a pytree that keeps shared weights.

    Otherwise a weight that appears twice would be drawn twice inside `jit`, but pay its KL once.
    """
    names = [field.name for field in dataclasses.fields(family)]

    def flatten(distribution: Any) -> tuple[list[tuple[Any, Any]], trees.Layout | None]:
        layout = trees.flatten(distribution.mean)[1]
        fields = [
            (GetAttrKey(name), trees.with_arrays(getattr(distribution, name))) for name in names
        ]
        return fields, layout if layout.shares else None

    def unflatten(layout: trees.Layout | None, fields: Any) -> Any:
        fields = list(fields)
        if layout and jax.tree.structure(fields[0]) == layout.structure:
            fields = [_shared_like(layout, field) for field in fields]
        return family(*fields)

    jax.tree_util.register_pytree_with_keys(family, flatten, unflatten)
    return family


def _shared_like(layout: trees.Layout, field: Any) -> Any:
    """Return `field` (such as the scales) with leaves tied like the mean's, unless it is scalar."""
    try:
        return layout.build(layout.distinct(layout.structure.flatten_up_to(field)))
    except ValueError:  # it is one number
        return field
