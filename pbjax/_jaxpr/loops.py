"""A while loop that, under `vmap`, stops computing the batch members (runs) that have ended.

JAX's own batched loop steps every run until the slowest ends. Here the runs step in a small group,
which is enough to share their matrix products. One that ends gives its place to one that waits.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from pbjax._jaxpr import programs
from pbjax._jaxpr.compilation import with_fast_convolutions
from pbjax._jaxpr.programs import tagged
from pbjax._numerics.precision import on_accelerator

Carry = TypeVar("Carry")
Leaves = list[Array]
_Packed = dict[str, Array]

CPU_GROUP, ACCELERATOR_GROUP = 32, 1024  # runs that step together
_LARGE = 2**14  # numbers in a matrix that is better shared than copied for every run
_COSTLY = 1000  # operations


def while_loop(
    going: Callable[[Carry], Array],
    step: Callable[[Carry], Carry],
    state: Carry,
    *,
    inherit: Callable[[Carry, Carry], Carry] | None = None,
) -> Carry:
    """Run a `lax.while_loop`, with the work that is the same in every step done only once.

    Args:
        inherit: Warm-starts the loops of a `vmap`. It maps a loop's state, and that of the loop
            before it on the outermost axis (usually ended), to the state to go on from. It may
            close over no array.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(state)
    if inherit:  # The tag keeps this program from sharing compiled code with one without it.
        leaves[0] = tagged(leaves[0], "pbjax.inherits")
    test, test_constants = _hoist_constants(going, state)
    body, body_constants = _hoist_constants(step, state)
    cut = len(test_constants)
    loop = _Loop(
        lambda constants, state: test(*constants[:cut], *state)[0],
        lambda constants, state: body(*constants[cut:], *state),
        inherit and (lambda *both: jax.tree.leaves(inherit(*map(structure.unflatten, both)))),
    )
    return jax.tree.unflatten(structure, loop([*test_constants, *body_constants], leaves))


def _hoist_constants(fn: Callable[[Any], Any], state: Any) -> tuple[Callable[..., Leaves], Leaves]:
    """Split `fn` into a function of constants and the state's leaves, and those constants.

    The constants include the results of costly steps that do not read the state. A cheap step stays
    inside the loop, since outside it would be a kernel of its own. A `stop_gradient` comes out,
    since the loop has no reverse derivative.
    """
    closed = jax.make_jaxpr(fn)(state)
    jaxpr, fixed = with_fast_convolutions(closed.jaxpr), set(closed.jaxpr.constvars)
    costly, within = set(jaxpr.constvars), []
    for step in jaxpr.eqns:
        # A broadcast would cost memory outside the loop.
        grows = sum(map(programs.size, step.outvars)) > sum(map(programs.size, step.invars))
        if fixed.issuperset(programs.operands([step])) and not grows and not step.effects:
            fixed.update(step.outvars)
            if programs.work([step]) > _COSTLY or step.primitive.name == "stop_gradient":
                costly.update(step.outvars)
                continue
        within.append(step)
    within = programs.steps_needed_for(jaxpr.outvars, within)
    used = programs.variables([*programs.operands(within), *jaxpr.outvars])
    handed = [v for v in used if v in costly]
    before = programs.steps_needed_for(handed, [s for s in jaxpr.eqns if not s.effects])
    constants = programs.evaluator(jaxpr, before, jaxpr.constvars, handed)(*closed.consts)
    return programs.evaluator(jaxpr, within, [*handed, *jaxpr.invars], jaxpr.outvars), constants


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A while loop under nested `vmap`s. The state has a leading axis for each, outermost first.

    Attributes:
        batched: For each of those dimensions, which constants have it too.
    """

    going: Callable[[Leaves, Leaves], Array]
    step: Callable[[Leaves, Leaves], Leaves]
    inherit: Callable[[Leaves, Leaves], Leaves] | None
    batched: tuple[Sequence[bool], ...] = ()

    def __call__(self, constants: Leaves, state: Leaves) -> Leaves:
        @custom_vmap
        def run(constants: Leaves, state: Leaves) -> Leaves:
            return self._run(constants, state)

        @run.def_vmap
        def _(size: int, batched: Any, constants: Leaves, state: Leaves) -> tuple[Leaves, Any]:
            state = [
                x if has else lax.broadcast(x, [size])
                for x, has in zip(state, batched[1], strict=True)
            ]
            wider = dataclasses.replace(self, batched=(batched[0], *self.batched))
            return wider(constants, state), [True] * len(state)

        return run(constants, state)

    def _run(self, constants: Leaves, state: Leaves) -> Leaves:
        if not self.batched:
            going = functools.partial(self.going, constants)
            return lax.while_loop(going, functools.partial(self.step, constants), state)
        if (dimension := self._dimension_with_matrices(constants)) is None:
            return self._run_in_groups(constants, state)
        others = self.batched[:dimension] + self.batched[dimension + 1 :]
        axes = [
            sum(flags[:dimension]) if flags[dimension] else None
            for flags in zip(*self.batched, strict=True)
        ]
        inner = dataclasses.replace(self, batched=others)._run
        return jax.vmap(inner, (axes, dimension), dimension)(constants, state)

    def _dimension_with_matrices(self, constants: Leaves) -> int | None:
        """Find a `vmap` axis, such as a kernel width, along which a large constant matrix varies.

        Only a matrix that several of the batched loops share counts. Without one, return None.
        """
        for x, *flags in zip(constants, *self.batched, strict=True):
            own = jnp.shape(x)[sum(flags) :]
            if any(flags) and not all(flags) and len(own) > 1 and math.prod(own) >= _LARGE:
                return flags.index(True)
        return None

    def _run_in_groups(self, constants: Leaves, state: Leaves) -> Leaves:
        shape = state[0].shape[: len(self.batched)]
        runs, flags = math.prod(shape), list(zip(*self.batched, strict=True))
        most = ACCELERATOR_GROUP if on_accelerator() else CPU_GROUP
        group = runs if runs <= 1.5 * most else most
        axes = [0 if any(has) else None for has in flags]
        going, step = jax.vmap(self.going, (axes, 0)), jax.vmap(self.step, (axes, 0))
        keep = jax.vmap(optax.tree.where)

        def step_group(chosen: Array, part: Leaves, fewest: Any) -> tuple[Leaves, Array]:
            """Step the `chosen` loops until at most `fewest` go on. Return states and that mask."""
            place = jnp.unravel_index(chosen, shape)
            own = [
                x[tuple(k for k, h in zip(place, has, strict=True) if h)] if any(has) else x
                for x, has in zip(constants, flags, strict=True)
            ]
            part = lax.while_loop(
                lambda part: going(own, part).sum() > fewest,
                lambda part: keep(going(own, part), step(own, part), part),
                part,
            )
            return part, going(own, part)

        def step_next_group(pool: tuple[_Packed, Array]) -> tuple[_Packed, Array]:
            """Advance a group of unfinished `vmap`ped loops until enough end to refill it."""
            packed, unfinished = pool
            stride, priority = math.prod(shape[1:]), ~unfinished
            if self.inherit:  # a run whose neighbour has not ended waits if it can
                is_early = jnp.pad(unfinished[:-stride], (stride, 0))
                priority = jnp.where(unfinished, is_early, 2)
            chosen = jnp.argsort(priority, stable=True)[:group]
            part = _unpacked(packed, flat, chosen)
            if self.inherit:
                neighbours = jnp.where(chosen >= stride, chosen - stride, chosen)
                part = jax.vmap(self.inherit)(part, _unpacked(packed, flat, neighbours))
            fewest = jnp.where(unfinished.sum() > group, group - 1 - group // 16, 0)
            part, is_left = step_group(chosen, part, fewest)
            after = _packed(part), is_left
            return jax.tree.map(lambda x, y: x.at[chosen].set(y), pool, after)

        if not runs:
            return state
        flat = [x.reshape(runs, *x.shape[len(shape) :]) for x in state]
        if group == runs:
            last, _ = step_group(jnp.arange(runs), flat, 0)
        else:
            pool = _packed(flat), jnp.ones(runs, bool)
            pool = lax.while_loop(lambda pool: pool[1].any(), step_next_group, pool)
            last = _unpacked(pool[0], flat, slice(None))
        return [x.reshape(y.shape) for x, y in zip(last, state, strict=True)]


def _packed(state: Leaves) -> _Packed:
    """Pack the state into one matrix per dtype, with a row for each run, to save kernels."""
    rows = [x.reshape(len(x), -1) for x in state]
    names = sorted({str(x.dtype) for x in rows})  # so that every process traces the same program
    return {name: jnp.concatenate([x for x in rows if str(x.dtype) == name], 1) for name in names}


def _unpacked(packed: _Packed, like: Leaves, runs: Any) -> Leaves:
    """Read the states of `runs` from the packed matrices, as leaves shaped like `like`."""
    rest, state = {name: x[runs] for name, x in packed.items()}, []
    for x in like:
        own, rest[str(x.dtype)] = jnp.split(rest[str(x.dtype)], [math.prod(x.shape[1:])], axis=1)
        state.append(own.reshape(len(own), *x.shape[1:]))
    return state
