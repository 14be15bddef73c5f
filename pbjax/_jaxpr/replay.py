"""Running a program in float64, with the results of its trainings put in and not computed again.

A training tags its results with names that stay in the program, so that they can be found there.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pbjax._jaxpr import programs
from pbjax._jaxpr.compilation import compile_for
from pbjax._jaxpr.programs import Program
from pbjax._jaxpr.tags import tagged, variables_with_tag
from pbjax._numerics.arrays import is_key
from pbjax._numerics.precision import is_narrow, widening

PARAMS_TAG, CODE_TAG = "pbjax.params", "pbjax.code"


def tag_training(trained: Any, code: Array) -> tuple[Any, Array]:
    """The leaves that a traced training produced and the code of how it ended, with their tags."""

    def tag(leaf: Array) -> Array:
        if is_key(leaf):  # what is tagged is kept in NumPy, which can hold only a key's bits
            bits = tag(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        return tagged(leaf, PARAMS_TAG)

    return jax.tree.map(tag, trained), tagged(code, CODE_TAG)


def widen_on_host(tree: Any) -> Any:
    """The tree with its narrow floats in float64, on the host."""
    return jax.tree.map(lambda x: np.asarray(x, np.float64) if is_narrow(x) else x, tree)


def replay(program: Program, arguments: Any, tag: str, trained: Sequence[np.ndarray]) -> Any:
    """Run a program that was traced in float64, with `trained` in place of what is tagged.

    The trainings are repeated if the result needs more of them than that, such as their last value,
    which must belong to the same run as their parameters.
    """
    jaxpr, constants = programs.inline_calls(program.jaxpr)
    given = variables_with_tag(jaxpr, tag)
    steps = programs.steps_needed_for(jaxpr.outvars, jaxpr.eqns, set(given))
    taggings = (step for step in jaxpr.eqns if set(step.outvars) & set(given))
    sources = set(programs.operands(taggings))
    is_trained_anyway = any(sources.intersection(step.outvars) for step in steps)
    shapes = [programs.type_of(v).shape for v in given]
    if is_trained_anyway or shapes != [np.shape(leaf) for leaf in trained]:
        given, trained = [], []
        steps = programs.steps_needed_for(jaxpr.outvars, jaxpr.eqns)
    evaluate = programs.evaluator(jaxpr, steps, [*jaxpr.invars, *given], jaxpr.outvars)
    with widening():
        dtypes = [programs.type_of(v).dtype for v in given]
        inputs = [*jax.tree.leaves(arguments), *map(np.asarray, trained, dtypes)]
        constants += program.one_by_one
        try:
            run = compile_for(evaluate, *constants, *inputs)
        except TypeError:  # A jitted helper has kept its float32 copy of a float64 array.
            constants = widen_on_host(constants)
            run = compile_for(evaluate, *constants, *inputs)
        leaves = [*map(np.asarray, run(*constants, *inputs))]
    return jax.tree.unflatten(jax.tree.structure(program.result), leaves)
