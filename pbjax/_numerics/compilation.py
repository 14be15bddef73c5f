"""Compile a function afresh from what it computes now, and reuse the executable when that repeats.

`jax.jit` remembers a function by its identity. A notebook that changes a global and calls the same
function again would get the old answer, which for a bound is an invalid one; and a new lambda with
the old body would be compiled again. Here the function is traced on every call, the arrays that it
closes over become arguments, and executables are remembered by the program's structure.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pbjax._numerics.checks import is_traced

_CAPACITY = 64
_programs: dict[Hashable, Any] = {}  # least recently used first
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
        run = _first_of_its_kind(run, jaxpr)

    def call(*values: Any) -> Any:
        leaves = run(constants, jax.tree.leaves(values))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return call


def _first_of_its_kind(jitted: Any, jaxpr: core.Jaxpr) -> Any:
    try:
        key = _structure(jaxpr)
        hash(key)
    except TypeError:  # a primitive has a parameter that cannot be compared
        return jitted
    with _lock:
        _programs[key] = first = _programs.pop(key, jitted)
        if len(_programs) > _CAPACITY:
            del _programs[next(iter(_programs))]
    return first


def _structure(jaxpr: core.Jaxpr) -> Hashable:
    """A value that is equal for two programs only if they compute the same."""
    numbers: dict[core.Var, int] = {}

    def operand(x: Any) -> Hashable:
        if isinstance(x, core.Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return numbers[x] if x in numbers else (numbers.setdefault(x, len(numbers)), x.aval)

    inputs = tuple(map(operand, [*jaxpr.constvars, *jaxpr.invars]))
    steps = tuple(
        (step.primitive, _parameters(step), *map(operand, [*step.invars, *step.outvars]))
        for step in jaxpr.eqns
    )
    return len(jaxpr.constvars), inputs, steps, tuple(map(operand, jaxpr.outvars))


def _parameters(step: core.JaxprEqn) -> Hashable:
    # Rules for derivatives are new objects in every trace, and an executable never calls them.
    if (
        step.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        and "call_jaxpr" in step.params
    ):
        return _parameter(step.params["call_jaxpr"])
    return tuple((name, _parameter(value)) for name, value in step.params.items())


def _parameter(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _structure(value.jaxpr), *(np.asarray(x).tobytes() for x in value.consts)
    if isinstance(value, core.Jaxpr):
        return _structure(value)
    return tuple(map(_parameter, value)) if isinstance(value, tuple | list) else value
