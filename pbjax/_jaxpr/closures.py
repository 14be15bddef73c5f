"""The arrays that a traced function closes over."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from pbjax._jaxpr.programs import Program, evaluator, find_sources, operands, type_of


def closed_over(program: Program) -> list[Any]:
    """The arrays that a program closes over, with those of the jitted functions that it calls."""

    def within(jaxpr: core.Jaxpr) -> Iterator[Any]:
        for step in jaxpr.eqns:
            yield from (x.val for x in step.invars if isinstance(x, core.Literal))
            for value in jax.tree.leaves(step.params):
                if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                    inner: Any = getattr(value, "jaxpr", value)
                    yield from (*getattr(value, "consts", ()), *within(inner))

    return [x for x in (*program.one_by_one, *within(program.jaxpr)) if jnp.ndim(x)]


def opened(program: Program) -> tuple[list[Any], Callable[..., list[Any]]]:
    """A program's closed-over values, and a function of them followed by its argument leaves."""
    jaxpr = (flat := program.flat()).jaxpr
    return flat.one_by_one, evaluator(jaxpr, jaxpr.eqns, jaxpr.invars, jaxpr.outvars)


def longest_axis_read_at(program: Program, position: int) -> int:
    """The longest axis of any closed-over array that is indexed by one argument leaf alone.

    `position` is that leaf's place among the arguments, counted back from the last as −1.
    """
    jaxpr = (flat := program.flat()).jaxpr
    marks = {v: frozenset([v is jaxpr.invars[position]]) for v in flat.arguments}
    sources, lengths = find_sources(jaxpr.eqns, marks), [0]
    for read in (operands([step]) for step in jaxpr.eqns):
        indices = (v for v in read if sources.get(v) == {True})
        if any(jnp.issubdtype(type_of(v).dtype, jnp.integer) for v in indices):
            lengths += [length for v in read if not sources.get(v) for length in type_of(v).shape]
    return max(lengths)
