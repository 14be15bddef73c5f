"""A problem's rows, the groups that make them independent, and keys for drawing among them."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics.arrays import is_key, on_host, one_key
from pbjax._numerics.checks import array_without_mask, is_traced
from pbjax._numerics.reduction import count_rows
from pbjax.certificates._groups import number_groups, row_weights

# For an array of limits, an independent whole number from 0 up to each.
Integers = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A pytree of arrays that share a first axis. An *example* is a group, or else a row.

    Attributes:
        tree: The arrays, in NumPy and in their own precision unless they are traced or keys.
        groups: Each row's group, numbered from 0, or None.
    """

    tree: Any
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, data: Any, groups: Any) -> Self:
        """Check what a user gave. A list of numbers, or a table, is one array."""
        tree = jax.tree.map(_numeric, data, is_leaf=_is_list_of_numbers)
        try:
            rows = count_rows(tree)
        except ValueError:
            shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
            raise ValueError(
                f"data must be arrays with one entry for each row, but their shapes are {shapes}"
            ) from None
        if isinstance(tree, list) and len(tree) > rows:
            raise ValueError(
                f"data is a list of {len(tree)} arrays, which would be read as columns of {rows} "
                "rows: stack them if they are rows, and make the list a tuple if they are not"
            )
        return cls(tree, None if groups is None else number_groups(groups, rows))

    def __len__(self) -> int:
        return count_rows(self.tree)

    @functools.cached_property
    def n(self) -> int:
        """The number of examples."""
        return len(self) if self.groups is None else int(self.groups.max()) + 1

    @property
    def weights(self) -> np.ndarray:
        """What each row counts for in the mean over examples."""
        return row_weights(np.arange(len(self)) if self.groups is None else self.groups)[0]

    def require_pairs_of_blocks(self) -> None:
        """Raise unless the groups cut a series into stretches of one length."""
        stretches = np.arange(len(self)) // (len(self) // self.n)
        if self.groups is None or not np.array_equal(self.groups, stretches):
            raise ValueError(
                "this bound counts pairs of neighbouring blocks, all of one length: pass "
                "groups=np.arange(steps) // (2 * length), and leave out any steps beyond the last "
                "whole pair"
            )

    def take(self, numbers: Any) -> Any:
        """These rows. Unless the numbers are traced, they stay on the host."""
        return jax.tree.map(lambda leaf: _at(leaf, numbers), self.tree)

    def one_of_each(self, examples: Any, integers: Integers) -> Any:
        """For each of these examples, the number of one of its rows, picked at random."""
        if self.groups is None:
            return examples
        order, starts, sizes = self._by_group
        return _at(order, _at(starts, examples) + integers(_at(sizes, examples)))

    def others(self, examples: Any, integers: Integers) -> Any:
        """For each of these examples another, picked at random. An only example gets itself."""
        return (examples + 1 + integers(np.full(examples.shape, max(1, self.n - 1)))) % self.n

    def map(self, fn: Callable[[Any, Array], Any], size: int) -> Any:
        """What `fn(rows, batch_number)` gives for each row. One batch is in memory at a time."""
        if len(self) <= size:
            return fn(jax.tree.map(jnp.asarray, self.tree), jnp.array(0))

        @functools.partial(jax.checkpoint, prevent_cse=False)  # and in the gradient too
        def one(number: Array) -> Any:
            return fn(self.take((number * size + jnp.arange(size)) % len(self)), number)

        results = lax.map(one, jnp.arange(-(-len(self) // size)))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(self)], results)

    @functools.cached_property
    def _by_group(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in the order of their groups, where each group starts, and its size."""
        groups = np.asarray(self.groups)
        sizes = np.bincount(groups)
        return np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes, sizes


def _at(array: Any, numbers: Any) -> Any:
    return jnp.asarray(array)[numbers] if is_traced(numbers) else array[np.asarray(numbers)]


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(
        np.isscalar(entry) or _is_list_of_numbers(entry) for entry in node
    )


def _numeric(given: Any) -> Any:
    if is_traced(given) or is_key(given):
        return given
    array = array_without_mask("data", given)
    array = np.array(array.tolist()) if array.dtype == object else array  # a table of mixed types
    if array.dtype.kind in "OSUMm":
        raise TypeError("data must hold only numbers, and none may be missing")
    if array.ndim and (missing := array != array).any():
        raise ValueError(
            f"data holds NaN in row {np.argwhere(missing)[0, 0]}, which a comparison would score "
            "as no loss: fill it in, and give the loss a mask if it needs one"
        )
    return array


def key_for(purpose: str, key: Any) -> Array:
    """A key of its own for each purpose, so that one key can safely be given to every step."""
    return jax.random.fold_in(one_key(key), zlib.crc32(purpose.encode()))


def generator_for(purpose: str, key: Array) -> np.random.Generator:
    """The same as a NumPy generator."""
    return np.random.default_rng(on_host(key_for(purpose, key)))


def integers_from(key: Array) -> Integers:
    """Whole numbers that may be traced. Call the result once."""
    return lambda limits: jax.random.randint(key, limits.shape, 0, limits)
