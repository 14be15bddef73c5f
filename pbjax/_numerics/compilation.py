"""Compile a function afresh from what it computes now, and reuse the executable when that repeats.

`jax.jit` remembers a function by its identity. A notebook that changes a global and calls the same
function again would get the old answer, which for a bound is an invalid one; and a new lambda with
the old body would be compiled again. Here the function is traced on every call, the arrays that it
closes over become arguments, and executables are remembered by the program's text.
"""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pbjax._numerics.checks import is_traced

_CAPACITY = 64
_programs: dict[tuple[bytes, int], Any] = {}  # least recently used first
_lock = threading.Lock()


def compiled(fn: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`fn`, compiled for arguments shaped like `examples`. Under a transformation it is inline."""
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*examples)
    constants = [jnp.asarray(constant) for constant in closed.consts]
    jaxpr, arguments = closed.jaxpr, jax.tree.leaves(examples)

    def program(constants: list[Any], arguments: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)

    run = jax.jit(program, keep_unused=True)
    if not is_traced((constants, arguments, jnp.zeros(()))):
        run = _first_with_the_same_text(run, constants, arguments)

    def call(*values: Any) -> Any:
        leaves = run(constants, jax.tree.leaves(values))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return call


def _first_with_the_same_text(jitted: Any, constants: list[Any], arguments: list[Any]) -> Any:
    text = jitted.lower(constants, arguments).as_text()
    if "callback" in text:  # the text does not say which Python function is called
        return jitted
    key = (hashlib.sha256(text.encode()).digest(), len(constants))
    with _lock:
        _programs[key] = first = _programs.pop(key, jitted)
        if len(_programs) > _CAPACITY:
            del _programs[next(iter(_programs))]
    return first
