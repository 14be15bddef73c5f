"""Naming a value in a traced program, so that it can be found there again.

The primitive is pbjax's own. What JAX's `checkpoint_name` leaves in a program depends on its flags.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pbjax._numerics.checks import is_traced

TRAINED, STATUS = "pbjax.params", "pbjax.code"  # the results of a training run, and how it ended
# A number that a cell's value grows with. If some entry of it makes the value NaN, then a NaN
# entry or the least entry must do so too.
INCREASING = "pbjax.increasing"

_tag = core.Primitive("pbjax_tag")
_tag.def_impl(lambda x, *, name: x)
_tag.def_abstract_eval(lambda x, *, name: x)
mlir.register_lowering(_tag, lambda _, x, *, name: [x])
ad.primitive_jvps[_tag] = lambda xs, tangents, *, name: (tagged(xs[0], name), tangents[0])
batching.primitive_batchers[_tag] = lambda xs, axes, *, name: (tagged(xs[0], name), axes[0])


def tagged(x: Any, name: str) -> Array:
    """The array `x` unchanged, but marked with this name in a traced program."""
    return _tag.bind(jnp.asarray(x), name=name)


def is_staging() -> bool:
    """Whether a step would now be recorded in a program, as under `jit`, and not run."""
    return is_traced(_tag.bind(np.False_, name=""))


def variables_with_tag(jaxpr: core.Jaxpr, name: str) -> list[core.Var]:
    """The variables of a flat program that have this name, outside any loop or branch."""
    steps = (step for step in jaxpr.eqns if step.primitive is _tag)
    return [step.outvars[0] for step in steps if step.params["name"] == name]
