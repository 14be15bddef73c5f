"""`minimize`: check the arguments, and pick the kind of run."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from pbjax._jaxpr.grids import tag_training
from pbjax._numerics.checks import NON_NEGATIVE, count, is_traced, scalar
from pbjax.optimize._checkpoint import Checkpoint
from pbjax.optimize._exact import exact_end, exact_loop
from pbjax.optimize._execution import End, Fit, execute, warn_if_unmoved, warn_of_nan
from pbjax.optimize._noisy import STATE_IN_LINE_SEARCH, NoisyRun
from pbjax.optimize._objective import Numbers, Objective, Stream, Trainable, as_argument
from pbjax.optimize._views import checked_optimizer, on_views


def minimize(
    objective: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation | None = None,
    *,
    steps: int = 1000,
    tol: float | None = None,
    data: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    has_aux: bool = False,
    state: Any = None,
    warm_start: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Fit:
    """Minimise a scalar function of a pytree, in a compiled loop. It works under `jit` and `vmap`.

    The objective is called as `objective(params)`, followed by those of the state, the data and a
    fresh key that are given. With `state`, `batch_size` or `key` it changes from step to step. Such
    a run is called noisy, and takes all its steps.

    If the objective or its gradient stops being finite, the run ends with a warning that says
    where, and returns the best finite point. `Fit.status` tells how any run ended.

    Args:
        objective: A differentiable function that returns one number.
        params: The start. Leaves that are not floating-point are held fixed. A weight that is
            shared within a flax NNX module stays shared.
        optimizer: Any optax optimiser. It sees the tree of `params`, with None for the fixed
            leaves. The default is L-BFGS, or for a noisy objective Adam with a learning rate that
            decays from 0.05.
        steps: The most updates to make.
        tol: The run has converged once ‖gradient‖·max(1, ‖params‖) ≤ tol·|value|; the default is
            the square root of machine epsilon. A noisy run ignores it.
        data: A pytree of arrays.
        batch_size: Pass this many shuffled rows of `data` at each step. Every batch is full, and
            every row is used equally often.
        key: The source of the objective's keys, and of the shuffling.
        has_aux: Whether the objective returns `(value, aux)`, where `aux` is a pytree of arrays.
            `Fit.aux` then holds it at the end, and `Fit.traces` holds its scalars at every step.
        state: A pytree of arrays, such as batch statistics, that each step hands to the next and
            that is never differentiated. The objective returns `(value, new_state)`, or with
            `has_aux` it returns `(value, (new_state, aux))`. The optimiser may have no line search.
        warm_start: In a sweep or under `vmap`, let a run of L-BFGS start where a neighbour has
            converged, in place of `params`. Use it for posteriors, and never to learn a prior,
            since the neighbour may have seen other rows.
        checkpoint: A file that receives the run's state every 30 seconds, on Ctrl-C and at the
            end. The same call resumes from it, and any other call refuses it.
        progress: Whether a run of more than two seconds shows a bar on standard error.

    Example:
        >>> fit = minimize(lambda x: 1 + (x - 3) ** 2, 0.0)
        >>> print(f"{fit.params:.3f} {fit.value:.3f} {fit.status}")
        3.000 1.000 converged
    """
    if not callable(objective):
        raise TypeError(f"objective must be a function, and comes first; got {objective!r:.60}")
    steps = count("steps", steps)
    tol = None if tol is None else scalar("tol", tol, NON_NEGATIVE)
    given, trainable = checked_optimizer(optimizer), Trainable(params)
    rule = given and on_views((given, trainable.view))
    data = data if isinstance(data, Numbers) else jax.tree.map(as_argument, data)
    f = Objective(objective, trainable, data, batch_size, key is not None, has_aux, state)
    is_exact = batch_size is None and key is None
    if is_exact and f.has_state and given is None:
        raise ValueError(STATE_IN_LINE_SEARCH)
    if warm_start and not (is_exact and given is None):
        raise ValueError(
            "warm_start is for the default L-BFGS: give no optimizer, batch_size or key"
        )
    is_noisy = f.has_state or not is_exact
    run = NoisyRun(f, rule, Stream.of(key, data, batch_size), steps) if is_noisy else None
    call = {"data": data, "key": key, "steps": steps, "batch_size": batch_size}
    file = None if checkpoint is None else Checkpoint(checkpoint, call, f, given, run, tol)
    if run is None:
        loop, first = exact_loop(f, rule, steps=steps, tol=tol, warm_start=warm_start)
        end = exact_end(f, *execute(loop, first, steps, progress, file))
    else:
        end = run.end(*execute(*run.compiled(), steps, progress, file, beyond=run.measurements))
    fit = _as_fit(end, f)
    if not is_traced(fit):
        if fit.status == "nan":
            warn_of_nan(fit, end.suspects(), trainable.names)
        elif given:
            warn_if_unmoved(fit, trainable.start, fit.params)
    return dataclasses.replace(fit, params=trainable.tree(fit.params))


def _as_fit(end: End, f: Objective) -> Fit:
    """Build a finished run's `Fit`, with flat parameters and, outside `jit`, an unpadded trace."""
    (params, model_state), code, log = end.trained, end.code, end.log
    trained = f.trainable.in_own_types(params), model_state
    if is_traced(log):
        trained, code = tag_training(trained, code)
    else:
        log = log[: int(end.steps) + 1]
    aux = f.aux(end.figures, *trained, *end.draw)
    value, trace = end.figures[0].astype(f.dtype), log[:, 0].astype(f.dtype)
    fit = Fit(trained[0], value, end.steps, trace, code, aux, f.traces(log), f.state_of(trained[1]))
    return fit if is_traced(log) else jax.device_put(fit)
