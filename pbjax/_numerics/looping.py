"""JAX's loops, under the names that the models call."""

from collections.abc import Callable
from typing import Any

from jax import lax

blocked_while = lax.while_loop


def blocked_fori(first: Any, last: Any, step: Callable[..., Any], state: Any, **_: int) -> Any:
    """`lax.fori_loop`."""
    return lax.fori_loop(first, last, step, state)
