"""A noisy run for large models, with each step called from the host."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._numerics.compilation import compiled
from pbjax._numerics.reduction import count_rows
from pbjax.optimize import _execution
from pbjax.optimize._batches import Batches
from pbjax.optimize._checkpoint import Checkpoint
from pbjax.optimize._noisy import NoisyRun
from pbjax.optimize._result import Code, Fit
from pbjax.optimize._run import Leaves, State


def minimize_by_steps(
    objective: Callable[[Any, Any, Array], Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    data: Any,
    batch_size: int,
    key: Array,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool,
) -> Fit:
    """`minimize` over minibatches, from checked arguments and floating-point `params`.

    Inside a compiled loop, XLA's CPU backend runs the gradient of a convolution about 20 times
    slower. The end is not assessed, which would compile the objective four more times: the status
    is "step limit" or "nan", and the value is the best running mean.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, params))
    data, n = jax.tree.map(jnp.asarray, data), count_rows(data)

    def f(leaves: Leaves, rows: Array | None, step_key: Array) -> Array:
        batch = jax.tree.map(lambda column: column[rows], data)
        return objective(jax.tree.unflatten(structure, leaves), batch, step_key)

    def finish(state: State) -> Fit:
        end = state.best_params if state.code == Code.NAN else state.params
        trace = jax.device_put(np.asarray(state.trace)[: int(state.step)])
        found = jax.tree.unflatten(structure, end)
        return Fit(found, state.best_value, state.step, trace, state.code)

    noise_key, shuffle_key = jax.random.split(key)
    batches = Batches(n, min(n, batch_size), shuffle_key)
    run = NoisyRun(f, optax.with_extra_args_support(optimizer), steps, 0.0, noise_key, batches)
    start = compiled(run.start, leaves)
    step = compiled(run.step, jax.eval_shape(start, leaves))
    parts = _execution.Parts(start, lambda state, stop: step(state), finish)
    file = Checkpoint.of(checkpoint, leaves, data, key, steps, batch_size)
    return _execution.execute(parts, leaves, steps, progress, file)
