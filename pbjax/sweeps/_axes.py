"""The axes of a sweep."""

import dataclasses
import warnings
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._numerics import trees
from pbjax._numerics.checks import POSITIVE, is_key, is_traced, require, unmasked
from pbjax._numerics.rounding import float_below

CHARGED = ("priors", "choices")
MINIMISED = ("posteriors", *CHARGED)


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """A named array, or pytree of arrays, whose entries lie along the first dimension."""

    name: str
    kind: str  # the keyword of `sweep` that it came from
    values: Any
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.values)[0])

    @property
    def labels(self) -> np.ndarray:
        """The entries if each is one number, and otherwise their positions."""
        is_flat = isinstance(self.values, np.ndarray) and self.values.ndim == 1
        return self.values if is_flat else np.arange(len(self))


def make_axis(name: str, kind: str, given: Any) -> Axis:
    """Check one axis and copy it to the host."""
    if is_traced(given):
        raise TypeError(f"the axis {name!r} is traced: call sweep outside jit, vmap and grad")
    entries = given if isinstance(given, list) else [given]
    if entries and _loses_sharing(entries[0]):
        warnings.warn(
            f"an entry of the axis {name!r} shares an NNX weight, which fn will get as two. Put "
            "nnx.state of each model on the axis, and merge it inside fn.",
            stacklevel=4,
        )
    if isinstance(given, range) or (isinstance(given, tuple) and all(map(np.isscalar, given))):
        given = list(given)
    if isinstance(given, list) and given:
        try:
            given = jax.tree.map(stacked, *given)
        except ValueError as error:
            raise ValueError(f"the entries of the axis {name!r} differ in shape: {error}") from None
    values = jax.tree.map(lambda leaf: _numbers(name, leaf), given)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(values)}
    if not lengths or (0,) in lengths:
        raise ValueError(f"the axis {name!r} is empty")
    if len(lengths) > 1 or () in lengths:
        shapes = [leaf.shape for leaf in jax.tree.leaves(values)]
        raise ValueError(
            f"the axis {name!r} must be a list of entries, or arrays of one length, got {shapes}"
        )
    return Axis(name, kind, values)


def _loses_sharing(entry: Any) -> bool:
    leaves, layout = trees.flatten(entry)
    return layout.shares and len(trees.flatten(jax.tree.map(lambda x: x, entry))[0]) > len(leaves)


def stacked(*entries: Any) -> Any:
    """Arrays along a new first dimension, on the host unless they are random keys."""
    return (jnp if is_key(entries[0]) else np).stack(entries)


def weighted(axis: Axis, given: Any) -> Axis:
    """The axis with a weight for each entry. A total that rounding took past 1 is scaled back."""
    name = f"weights[{axis.name!r}]"
    require(name, given, POSITIVE)
    if np.shape(given) != (len(axis),):
        raise ValueError(f"{name} needs one for each of {len(axis)} entries, got {np.shape(given)}")
    exact = [Fraction(weight) for weight in np.asarray(given, np.float64).tolist()]
    if (total := sum(exact)) > 1 + 1e-6:
        raise ValueError(f"{name} must total at most 1, got {float(total):.7g}")
    return dataclasses.replace(
        axis, weights=np.array([float_below(w / max(1, total)) for w in exact])
    )


def _numbers(name: str, leaf: Any) -> Any:
    if is_key(leaf):
        return leaf
    array = np.array(unmasked(f"the axis {name!r}", leaf))
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"the axis {name!r} must hold numbers, got {leaf!r:.60}")
    if array.dtype.kind in "iu":
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if not np.array_equal(narrow, array):
            raise ValueError(f"the axis {name!r} overflows {narrow.dtype}: give it as floats")
    return array
