"""Compile a function afresh from what it computes now, and reuse the executable when that repeats.

`jax.jit` remembers a function by its identity. A notebook that changes a global and calls the same
function again would get the old answer, which for a bound is an invalid one; and a new lambda with
the old body would be compiled again. Here the function is traced on every call, the arrays that it
closes over become arguments, and executables are remembered by the program's structure.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pbjax._jaxpr.convolutions import with_fast_convolutions
from pbjax._jaxpr.programs import Program, with_steps
from pbjax._numerics.arrays import on_host
from pbjax._numerics.checks import is_traced

Built = TypeVar("Built")

_CAPACITY = 128
_programs: dict[Hashable, Any] = {}  # least recently used first
_lock = threading.Lock()
_structures: "weakref.WeakKeyDictionary[core.Jaxpr, Structure]" = weakref.WeakKeyDictionary()


def compile_for(fn: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`fn`, compiled for arguments shaped like `examples`. Under a transformation it is inline."""
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*examples)
    constants = [jnp.asarray(constant) for constant in closed.consts]
    # A newer JAX keeps the constants in the program. Remembered, its float32 copy of a NumPy array
    # would stand in for that array in float64 too.
    whole, arguments = closed.jaxpr, jax.tree.leaves(examples)
    jaxpr = with_steps(whole, [*whole.constvars, *whole.invars], whole.eqns, whole.outvars)

    def program(constants: list[Any], arguments: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(with_fast_convolutions(jaxpr), [], *constants, *arguments)

    run = jitted = jax.jit(program, keep_unused=True)
    if not is_traced((constants, arguments, jnp.zeros(()))):
        run = recall_or_build(Structure(jaxpr), lambda: jitted)

    def call(*values: Any) -> Any:
        leaves = run(constants, jax.tree.leaves(values))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return call


def jit_by_structure(fn: Callable[..., Any], program: Program, key: Hashable) -> Callable[..., Any]:
    """`fn` with `program` as its first argument, traced only once for programs of one structure.

    `key` must determine everything else that `fn` depends on.
    """
    blank = dataclasses.replace(program, constants=[])

    def call(constants: list[Any], *arguments: Any) -> Any:
        return fn(dataclasses.replace(blank, constants=constants), *arguments)

    structure = _structure_of(blank.jaxpr), blank.vectors, jax.tree.structure(blank.result)
    jitted = recall_or_build((key, structure), lambda: jax.jit(call))
    return functools.partial(jitted, [jnp.asarray(constant) for constant in program.constants])


def recall_or_build(key: Hashable, build: Callable[[], Built]) -> Built:
    """What `build` returned for an equal key lately, or else what it returns now."""
    with _lock:
        first = _programs.pop(key, None)
    first = build() if first is None else first
    with _lock:
        _programs[key] = first
        if len(_programs) > _CAPACITY:
            del _programs[next(iter(_programs))]
    return first


class Structure:
    """A key that is equal for two programs only if they compute the same."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._parts = _parts(jaxpr)
        try:
            self._hash = hash(self._parts)
        except TypeError:  # a primitive has a parameter that cannot be compared
            self._parts = (_Unique(repr(self._parts)),)
            self._hash = id(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._parts == other._parts

    def __repr__(self) -> str:
        return repr(self._parts)


def _structure_of(jaxpr: core.Jaxpr) -> Structure:
    """Worked out once for each program, since JAX reuses the programs of jitted functions."""
    if jaxpr not in _structures:
        _structures[jaxpr] = Structure(jaxpr)
    return _structures[jaxpr]


class _Unique:
    """Equal to nothing else, but printed as the text, so that a digest still tells the program."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _parts(jaxpr: core.Jaxpr) -> tuple[Any, ...]:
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
    if step.primitive.name == "custom_vmap_call":  # likewise, and its rule must agree with this
        return _parameter(step.params["call"])
    return tuple((name, _parameter(value)) for name, value in step.params.items())


def _parameter(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        return _structure_of(jaxpr), *(on_host(x).tobytes() for x in getattr(value, "consts", ()))
    if hasattr(value, "in_avals") and hasattr(value, "params"):  # an operation in an object
        return type(value), *map(_parameter, value.params.items())
    return tuple(map(_parameter, value)) if isinstance(value, tuple | list) else value
