"""Loops that seldom make an accelerator wait for the host.

A GPU copies the condition of every `while_loop` to the host, and waits for the answer. A loop of a
fixed length needs no answer. On a CPU these are the plain loops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import optax
from jax import Array, lax

from pbjax._numerics.devices import on_accelerator

Carry = TypeVar("Carry")

BLOCK = 8  # steps between two waits. Up to one fewer are computed in vain at the end.


def blocked_while(
    going: Callable[[Carry], Array],
    step: Callable[[Carry], Carry],
    state: Carry,
    *,
    block: int = BLOCK,
) -> Carry:
    """`lax.while_loop`, which an accelerator runs `block` steps at a time."""
    if not on_accelerator():
        return lax.while_loop(going, step, state)

    def step_unless_done(_: Array, state: Carry) -> Carry:
        return optax.tree.where(going(state), step(state), state)

    return lax.while_loop(going, lambda s: lax.fori_loop(0, block, step_unless_done, s), state)


def blocked_fori(
    first: Any,
    last: Any,
    step: Callable[[Array, Carry], Carry],
    state: Carry,
    *,
    block: int = BLOCK,
) -> Carry:
    """`lax.fori_loop`, for ends that are traced."""
    if not on_accelerator():
        return lax.fori_loop(first, last, step, state)
    return blocked_while(
        lambda both: both[0] < last,
        lambda both: (both[0] + 1, step(*both)),
        (first, state),
        block=block,
    )[1]


def computed_once(flag: Array) -> Array:
    """The same flag. XLA copies cheap steps into each kernel that reads them, but never a root."""
    return jnp.sqrt(flag.astype(jnp.float32)) > 0.5
