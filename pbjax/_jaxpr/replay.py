"""Running a program again in float64, with its trained parameters put in and not trained anew."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pbjax._jaxpr import tags
from pbjax._jaxpr.compilation import compile_for
from pbjax._jaxpr.programs import Program, evaluator, operands, steps_needed_for, type_of
from pbjax._numerics.arrays import is_key
from pbjax._numerics.precision import is_narrow, widening


def tag_training(trained: Any, code: Array) -> tuple[Any, Array]:
    """Tag the parameters and the status code of a traced training run, for a sweep to find."""

    def tag(leaf: Array) -> Array:
        if is_key(leaf):  # what is tagged is kept in NumPy, which can hold only a key's bits
            bits = tag(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        return tags.tagged(leaf, tags.TRAINED)

    return jax.tree.map(tag, trained), tags.tagged(code, tags.STATUS)


def widen_on_host(tree: Any) -> Any:
    """The tree with its narrow floats in float64, on the host."""
    return jax.tree.map(lambda x: np.asarray(x, np.float64) if is_narrow(x) else x, tree)


def replay(program: Program, arguments: Any, trained: Sequence[np.ndarray]) -> Any:
    """Run a program that was traced in float64, with `trained` in place of its tagged parameters.

    Training is repeated if the result needs more than the parameters, such as the last value of the
    objective, which must come from the same run as they do.
    """
    jaxpr = (flat := program.flat()).jaxpr
    given = tags.variables_with_tag(jaxpr, tags.TRAINED)
    steps = steps_needed_for(jaxpr.outvars, jaxpr.eqns, set(given))
    sources = set(operands(step for step in jaxpr.eqns if set(step.outvars) & set(given)))
    is_trained_anyway = any(sources.intersection(step.outvars) for step in steps)
    if is_trained_anyway or [type_of(v).shape for v in given] != [*map(np.shape, trained)]:
        given, trained, steps = [], [], steps_needed_for(jaxpr.outvars, jaxpr.eqns)
    evaluate = evaluator(jaxpr, steps, [*jaxpr.invars, *given], jaxpr.outvars)
    with widening():
        constants, dtypes = flat.one_by_one, [type_of(v).dtype for v in given]
        inputs = [*jax.tree.leaves(arguments), *map(np.asarray, trained, dtypes)]
        try:
            run = compile_for(evaluate, *constants, *inputs)
        except TypeError:  # A jitted helper has kept its float32 copy of a float64 array.
            constants = widen_on_host(constants)
            run = compile_for(evaluate, *constants, *inputs)
        leaves = [*map(np.asarray, run(*constants, *inputs))]
    return jax.tree.unflatten(jax.tree.structure(program.result), leaves)
