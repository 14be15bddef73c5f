"""`minimize`: check the arguments, and pick the kind of run."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pbjax._jaxpr.grids import tag_training
from pbjax._numerics.arrays import key_for, one_key
from pbjax._numerics.checks import NON_NEGATIVE, count, is_traced, scalar
from pbjax._numerics.reduction import count_rows
from pbjax.optimize._checkpoint import Call, Checkpoint
from pbjax.optimize._exact import exact_end, exact_loop
from pbjax.optimize._execution import End, Fit, execute, warn_if_unmoved, warn_of_nan
from pbjax.optimize._noisy import STATE_IN_LINE_SEARCH, NoisyRun, draws_for, noisy_end
from pbjax.optimize._objective import Numbers, Objective, Stream, Trainable, as_argument
from pbjax.optimize._views import Optimizer, checked_optimizer, frozen_leaves, on_views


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
            the square root of machine epsilon. A noisy run has converged if neither the end of its
            trace nor a further step gains more than tol·|value|, and the noise is small enough to
            tell; the default is 1e-3. At 0 that test is skipped, which saves a fifth of the time.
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
    # Half precision would round most updates away, so the run keeps those leaves in float32.
    leaves = [leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) for leaf in trainable.start]
    views = [(given, trainable.view)] if given else []
    frozen = frozen_leaves(on_views(*views), leaves) if given else (False,) * len(leaves)
    data = data if isinstance(data, Numbers) else jax.tree.map(as_argument, data)
    call = Call(trainable.start, data, key, steps, batch_size, tol=tol)
    f = _objective(objective, trainable, leaves, call, has_aux=has_aux, state=state)
    is_exact = batch_size is None and key is None
    if is_exact and f.has_state and given is None:
        raise ValueError(STATE_IN_LINE_SEARCH)
    if warm_start and not (is_exact and given is None):
        raise ValueError(
            "warm_start is for the default L-BFGS: give no optimizer, batch_size or key"
        )
    run = None if is_exact and not f.has_state else _noisy_run(f, views, call)
    call = call._replace(state=f.first_state or None)
    file = None if checkpoint is None else Checkpoint(checkpoint, call, views, leaves, run)

    drive = functools.partial(execute, steps=steps, progress=progress, checkpoint=file)
    if run is None:
        rule = on_views(*views) if given else None
        options: Any = {"steps": steps, "tol": tol, "warm_start": warm_start}
        end = exact_end(f, leaves, *drive(*exact_loop(f, leaves, rule, frozen, **options)))
    else:
        loop, first = run.compiled(leaves)
        tol = 1e-3 if tol is None else tol
        last, log = drive(loop, first, beyond=draws_for(steps) if tol else 0)
        end = noisy_end(run, loop, last, log, origin=leaves, frozen=frozen, tol=tol)
    fit = _as_fit(end, f, trainable)
    if not is_traced(fit):
        if fit.status == "nan":
            warn_of_nan(fit, end.suspects(), trainable.names)
        elif given:
            warn_if_unmoved(fit, trainable.start, fit.params)
    return dataclasses.replace(fit, params=trainable.tree(fit.params))


def _as_fit(end: End, f: Objective, trainable: Trainable) -> Fit:
    """Build a finished run's `Fit`, with flat parameters and, outside `jit`, an unpadded trace."""
    trained, code, log = (trainable.in_own_types(end.params), end.model_state), end.code, end.log
    if is_traced(log):
        trained, code = tag_training(trained, code)
    else:
        log = log[: int(end.steps) + 1]
    aux = f.aux(end.figures, *trained, *end.draw)
    value, trace = end.figures[0].astype(f.dtype), log[:, 0].astype(f.dtype)
    fit = Fit(trained[0], value, end.steps, trace, code, aux, f.traces(log), f.state_of(trained[1]))
    return fit if is_traced(log) else jax.device_put(fit)


def _objective(
    fn: Callable[..., Any], trainable: Trainable, leaves: list[Any], call: Call, **options: Any
) -> Objective:
    in_batches = call.batch_size is not None
    if in_batches and not isinstance(call.data, Numbers):
        count_rows(call.data)
    dtype = jnp.result_type(jnp.float32, *leaves)
    options = {"has_aux": False, "in_batches": in_batches} | options
    return Objective(
        fn, trainable.tree, dtype, data=call.data, takes_key=call.key is not None, **options
    )


def _noisy_run(f: Objective, views: list[tuple[Optimizer, Any]], call: Call) -> NoisyRun:
    """Build a noisy run from `minimize`'s arguments, with Adam and key 0 as the defaults."""
    stream = Stream(key_for("steps", jax.random.key(0) if call.key is None else one_key(call.key)))
    if call.batch_size is not None:
        size = count("batch_size", call.batch_size)
        rows = (
            call.data if isinstance(call.data, Numbers) else Numbers(count_rows(call.data), False)
        )
        stream = Stream(stream.key, rows.n, size if rows.repeat else min(rows.n, size))
    adam = optax.adam(optax.cosine_decay_schedule(0.05, call.steps))
    optimizer = on_views(*views) if views else optax.with_extra_args_support(adam)
    return NoisyRun(f, optimizer, stream, call.steps)
