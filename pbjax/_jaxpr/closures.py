"""The arrays that a traced function holds, and did not get as arguments."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pbjax._jaxpr import programs
from pbjax._jaxpr.programs import Program, type_of


def closed_over(program: Program) -> list[Any]:
    """Its arrays, with those of the jitted functions that it calls at any depth."""

    def within(jaxpr: core.Jaxpr) -> Iterator[Any]:
        for step in jaxpr.eqns:
            yield from (x.val for x in step.invars if isinstance(x, core.Literal))
            for value in jax.tree.leaves(step.params):
                if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                    inner: Any = getattr(value, "jaxpr", value)
                    yield from (*getattr(value, "consts", ()), *within(inner))

    arrays = program.constants[: len(program.constants) - program.vectors]
    return [x for x in (*arrays, *within(program.jaxpr)) if jnp.ndim(x)]


def opened(program: Program) -> tuple[list[Any], Callable[..., list[Any]]]:
    """All that it holds, and itself as a function of those and then of its arguments' leaves."""
    jaxpr, held = programs.inline_calls(program.jaxpr)
    held += program.one_by_one
    return held, programs.evaluator(jaxpr, jaxpr.eqns, jaxpr.invars, jaxpr.outvars)


def longest_axis_read_at(program: Program, position: int) -> int:
    """The longest axis of an array of its own that meets an index made from one argument.

    `position` is that argument's place among the leaves, counted back from the last as −1.
    """
    jaxpr, held = programs.inline_calls(program.jaxpr)
    first = len(held) + len(program.one_by_one)
    marks = {v: frozenset([v is jaxpr.invars[position]]) for v in jaxpr.invars[first:]}
    sources, lengths = programs.find_sources(jaxpr.eqns, marks), [0]
    for operands in (programs.operands([step]) for step in jaxpr.eqns):
        indices = (v for v in operands if sources.get(v) == {True})
        if any(jnp.issubdtype(type_of(v).dtype, jnp.integer) for v in indices):
            lengths += [size for v in operands if not sources.get(v) for size in type_of(v).shape]
    return max(lengths)
