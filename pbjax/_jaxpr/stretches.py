"""Cutting the long loops of a traced program into stretches, between which the host is asked.

A sweep compiles whole trainings into one call. Without this, nothing could watch or stop them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from pbjax._jaxpr import programs
from pbjax._jaxpr.programs import Step
from pbjax._jaxpr.tags import tagged, variables_with_tag

# From the steps made and the steps to make, to the step at which to ask again, or −1 to give up.
Listener = Callable[[Any, Any], Any]

_TAG = "pbjax.last_step"


def tag_last_step(stop: Array) -> Array:
    """`stop`, as the end of a while loop whose state begins with its count of steps from 0."""
    return tagged(stop, _TAG)


def long_loops(jaxpr: core.Jaxpr, steps: Sequence[Step]) -> dict[int, int]:
    """For each loop with a tagged end, by its place among the steps: which operand that end is."""
    ends = set(variables_with_tag(jaxpr, _TAG))
    return {
        k: step.invars.index(end)
        for k, step in enumerate(steps)
        if step.primitive.name == "while"
        for end in ends.intersection(programs.operands([step]))
    }


def in_stretches(jaxpr: core.Jaxpr, steps: Sequence[Step], listener: Listener) -> list[Step]:
    """The steps of an inlined program, with each long loop asking `listener` how far to go."""
    loops = long_loops(jaxpr, steps)
    return [
        _asking(step, loops[k], listener) if k in loops else step for k, step in enumerate(steps)
    ]


def _asking(loop: Step, end: int, listener: Listener) -> Step:
    @jax.jit
    def run(*operands: Array) -> list[Array]:
        constants, state = [*operands[: -len(loop.outvars)]], [*operands[-len(loop.outvars) :]]
        last = constants[end]

        def stretch(carried: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            stop, state = carried
            given = [*constants[:end], stop, *constants[end + 1 :], *state]
            state = loop.primitive.bind(*given, **loop.params)
            # Reading the loop's own count makes the question wait for the stretch.
            further = jax.pure_callback(listener, last, state[0], last, vmap_method="sequential")
            return jnp.where(stop < last, jnp.minimum(further, last), -1), state

        return lax.while_loop(lambda carried: carried[0] >= 0, stretch, (0 * last, state))[1]

    (call,) = jax.make_jaxpr(run)(*map(programs.type_of, loop.invars)).jaxpr.eqns
    return call.replace(invars=loop.invars, outvars=loop.outvars)
