"""`minimize`: check the arguments, and pick the kind of run."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pbjax._numerics.checks import NON_NEGATIVE, count, is_traced, one_key, scalar
from pbjax._numerics.precision import is_widening
from pbjax._numerics.programs import Program
from pbjax._numerics.reduction import count_rows
from pbjax.optimize import _execution
from pbjax.optimize._batches import Batches
from pbjax.optimize._checkpoint import Checkpoint
from pbjax.optimize._exact import ExactRun
from pbjax.optimize._noisy import NoisyRun
from pbjax.optimize._result import CODE_TAG, PARAMS_TAG, Fit
from pbjax.optimize._run import Leaves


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
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Fit:
    """Minimise a scalar function of a pytree, in a compiled loop. It works under `jit` and `vmap`.

    The objective is called as `objective(params)`, followed by `data` if that is given, and then
    by a fresh key if `key` is given. With `batch_size` or `key` it is noisy, and all steps are run.

    If the objective or its gradient stops being finite, the run ends with a warning and returns
    the best finite point. `Fit.status` tells how any run ended.

    Args:
        objective: A differentiable function that returns one number.
        params: The start. Leaves that are not floating-point are held fixed.
        optimizer: Any optax optimiser. The default is L-BFGS, or for a noisy objective Adam with a
            rate that decays from 0.05.
        steps: The most updates to make.
        tol: The run has converged once ‖gradient‖·max(1, ‖params‖) ≤ tol·|value|; the default is
            the root of machine epsilon. A noisy run has converged if the last two quarters of its
            trace differ by less than tol·|value| beyond their noise; the default is 1e-3.
        data: A pytree of arrays.
        batch_size: Pass this many shuffled rows of `data` at each step. Every batch is full, and
            every row is used equally often.
        key: The source of the objective's keys, and of the shuffling.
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
    require_optimizer(optimizer)
    if optimizer is not None:
        optimizer = optax.with_extra_args_support(optimizer)
    leaves, rebuild = _trainable(params)
    dtype = jnp.result_type(jnp.float32, *leaves)
    data = jax.tree.map(jnp.asarray, data)

    def f(leaves: Leaves, rows: Array | None = None, step_key: Array | None = None) -> Array:
        batch = data if rows is None else jax.tree.map(lambda column: column[rows], data)
        extras = ([] if data is None else [batch]) + ([] if key is None else [step_key])
        return _one_number(objective(rebuild(leaves), *extras)).astype(dtype)

    if batch_size is None and key is None and optimizer is None:
        parts = _execution.lbfgs(Program.of(jax.value_and_grad(f), leaves), steps, tol)
    elif batch_size is None and key is None:
        exact = Program.of(f, leaves)
        parts = _execution.parts(
            ExactRun(exact, jax.value_and_grad(exact), optimizer, steps, tol), leaves
        )
    else:
        noise_key, shuffle_key = jax.random.split(
            jax.random.key(0) if key is None else one_key(key)
        )
        batches = None
        if batch_size is not None:
            n = count_rows(data)
            batches = Batches(n, min(n, count("batch_size", batch_size)), shuffle_key)
        optimizer = optimizer or optax.with_extra_args_support(
            optax.adam(optax.cosine_decay_schedule(0.05, steps))
        )
        run = NoisyRun(f, optimizer, steps, 1e-3 if tol is None else tol, noise_key, batches)
        parts = _execution.parts(run, leaves)

    file = Checkpoint.of(checkpoint, leaves, data, key, steps, batch_size)
    fit = _execution.execute(parts, leaves, steps, progress, file)
    if is_traced(fit):
        trained = [checkpoint_name(leaf, PARAMS_TAG) for leaf in fit.params]
        code = checkpoint_name(fit._code, CODE_TAG)
        return dataclasses.replace(fit, params=rebuild(trained), _code=code)
    fit = dataclasses.replace(fit, params=rebuild(fit.params))
    warn_of_nan(fit)
    return dataclasses.replace(
        fit, trace=jax.device_put(np.asarray(fit.trace)[: int(fit.steps) + 1])
    )


def warn_of_nan(fit: Fit) -> None:
    if fit.status == "nan":
        message = f"minimize met NaN or infinity by step {fit.steps} and kept the best point before"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def require_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(f"optimizer must be like optax.adam(0.01), got {optimizer!r}")


def _trainable(params: Any) -> tuple[Leaves, Callable[[Leaves], Any]]:
    """The floating-point leaves, and the function that puts new ones back among the others."""
    leaves, structure = jax.tree.flatten(params)
    chosen = [
        isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)
        for leaf in leaves
    ]
    if not any(chosen):
        raise ValueError("params has no floating-point leaf to train: write 0.0, not 0")

    def rebuild(trained: Leaves) -> Any:
        source = iter(trained)
        merged = [next(source) if c else leaf for leaf, c in zip(leaves, chosen, strict=True)]
        return jax.tree.unflatten(structure, merged)

    floating = [leaf for leaf, c in zip(leaves, chosen, strict=True) if c]
    wide = [jnp.float64] if is_widening() else []
    return [jnp.asarray(leaf, jnp.result_type(leaf, *wide)) for leaf in floating], rebuild


def _one_number(value: Any) -> Array:
    if isinstance(value, tuple | list | dict) or jnp.shape(value) != ():
        got = jax.tree.map(jnp.shape, value)
        raise ValueError(f"the objective must return one number, got shape {got}")
    return jnp.asarray(value)
