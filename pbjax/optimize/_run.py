"""What exact and noisy runs share: their state, the test for saturation, and tree arithmetic."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax.optimize.result import Fit

Leaves = list[Array]

_PROBES = np.outer([1, -1], [0.01, 0.1, 1, 10, 100]).ravel()
_RISE = 1e-4


class State(NamedTuple):
    """A run in progress. `memory` holds whatever else that kind of run needs."""

    step: Array
    code: Array
    params: Leaves
    best_params: Leaves
    best_value: Array
    trace: Array
    memory: Any


class Run(Protocol):
    """A way to minimise, in three pure parts, so that the host can look in between."""

    def start(self, params: Leaves) -> State: ...

    def advance(self, state: State, stop: Array) -> State: ...

    def finish(self, state: State) -> Fit: ...


def choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def all_finite(tree: Any) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def along(f: Callable[[Leaves], Array], params: Leaves, direction: Leaves, steps: Array) -> Array:
    """`f` at each of several steps along a direction."""

    def at(step: Array) -> Array:
        return f([(x + step * d).astype(x.dtype) for x, d in zip(params, direction, strict=True)])

    return lax.map(at, steps)


def is_saturated(f: Callable[[Leaves], Array], params: Leaves) -> Array:
    """Whether `f` is at a ceiling here. Away from a minimum it rises; from a ceiling it cannot."""
    signs = np.random.default_rng(0)
    direction = [
        signs.choice([-1, 1]) * jnp.cos(jnp.arange(x.size)).reshape(x.shape) for x in params
    ]
    direction = [d * jnp.maximum(1, abs(x)) for d, x in zip(direction, params, strict=True)]
    values = along(f, params, direction, jnp.asarray([0, *_PROBES]))
    return jnp.isfinite(values[0]) & ~jnp.any(values[1:] > values[0] + _RISE * abs(values[0]))
