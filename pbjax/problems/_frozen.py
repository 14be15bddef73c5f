"""Frozen weights: those that a problem's functions read, and that neither train nor are saved."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pbjax._jaxpr.compilation import digest
from pbjax._numerics import trees
from pbjax._numerics.checks import is_traced

_HASHED = jax.Array | np.generic | int | float | str
_NAMING = "The frozen weights owe nothing to those examples. Their fingerprint is "


class Frozen:
    """A pytree of weights, put on the device once, for functions that take it as a third argument.

    With None in place of the weights, functions stay as they are.
    """

    def __init__(self, weights: Any) -> None:
        if is_traced(weights):
            raise TypeError("frozen must be concrete: make the weights outside jit and sweep")
        with jax.ensure_compile_time_eval():
            self.weights = jax.tree.map(
                lambda x: jnp.array(x) if isinstance(x, np.ndarray) else x, weights
            )
        for leaf in jax.tree.leaves(self.weights):
            is_function = callable(leaf) and hasattr(leaf, "__name__")  # as in an equinox module
            if not (is_function or isinstance(leaf, _HASHED)):
                raise TypeError(f"frozen must be a pytree of arrays, got a {type(leaf).__name__}")

    def given_to(self, fn: Callable[..., Any] | None) -> Any:
        """Return `fn` with the weights filled in as its third argument."""
        if fn is None or self.weights is None:
            return fn
        return lambda hypothesis, row: fn(hypothesis, row, self.weights)

    @functools.cached_property
    def assumptions(self) -> list[str]:
        """The sentence, if any, by which a certificate names the weights' SHA-256 digest."""
        pairs = zip(trees.paths(self.weights), jax.tree.leaves(self.weights), strict=True)
        parts = [x for path, leaf in pairs if isinstance(leaf, _HASHED) for x in (path, leaf)]
        return [] if self.weights is None else [f"{_NAMING}{digest(parts)}."]

    def require_certified(self, assumptions: Sequence[str]) -> None:
        """Raise unless these are the weights that a certificate's `assumptions` name."""
        if (named := [x for x in assumptions if x.startswith(_NAMING)]) != self.assumptions:
            had, has = (x[0][len(_NAMING) :][:12] if x else None for x in (named, self.assumptions))
            raise ValueError(
                "frozen must be the weights that were certified, by name, type and value: their "
                f"fingerprint began with {had}, and not {has}"
            )
