"""Resuming a training from a checkpoint of version 1.

That held the step, the code, the parameters, the best ones, their value and the trace, then what
the kind of run needed, and last a trace for each scalar of the aux.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax.optimize._exact import ExactState
from pbjax.optimize._execution import Loop
from pbjax.optimize._noisy import NoisyRun, NoisyState
from pbjax.optimize._stream import Stream

_KEYS = 32  # over which the spread of a trace is measured


def exact_from_version_1(
    arrays: list[np.ndarray], start: ExactState, log: np.ndarray, leaves: int, is_lbfgs: bool
) -> tuple[ExactState, np.ndarray]:
    """The run, about to look again at its last point. L-BFGS learns the curvature anew."""
    rest = iter(arrays)
    step, _ = next(rest), next(rest)
    params, best = (np.concatenate([*map(np.ravel, _take(rest, leaves))]) for _ in range(2))
    _, trace, *_ = _take(rest, 3 + leaves)
    method = start.method if is_lbfgs else _like(start.method, rest)
    _take(rest, (3 + 4 * leaves - 1) * is_lbfgs)
    _, first_slope = _take(rest, 2)
    log = np.column_stack([trace, *arrays[len(arrays) + 1 - log.shape[1] :]]).astype(log.dtype)
    lowest = log[np.argmin(np.nan_to_num(trace, nan=np.inf))]
    here, first = start.here._replace(params=params), np.array([trace[0], first_slope])
    fields = {"here": here, "best": best, "lowest": lowest, "first": first, "method": method}
    return start._replace(step=step - 1, **fields), log


def noisy_from_version_1(
    arrays: list[np.ndarray], start: NoisyState, log: np.ndarray, stream: Stream
) -> tuple[NoisyState, np.ndarray]:
    """The run, which goes on with the batches and keys of today."""
    rest = iter(arrays)
    step, code, params, best, lowest, trace = _like((0, 0, *[start.params] * 2, 0, 0), rest)
    optimizer = _like(start.optimizer, rest)
    _take(rest, 3 * bool(stream.size))
    smoothed, model_state, best_model_state = _like((0, *[start.model_state] * 2), rest)
    traces = np.column_stack([trace, *rest])
    # A network's run kept no trace of its risk and its KL.
    traces = np.pad(traces, [(0, 0), (0, log.shape[1] - traces.shape[1])], constant_values=np.nan)
    log = np.concatenate([log[:1], traces[:-1]], dtype=log.dtype)
    kept = step, code, params, model_state, (best, best_model_state), lowest, smoothed, optimizer
    return NoisyState(*kept, stream.cursor(int(step)), start.last), log


def noisy_beginnings(run: NoisyRun, params: Any, key: Array, rows: int, steps: int) -> np.ndarray:
    """The first values of a run on the batches of version 1, under many keys.

    Args:
        key: The one that the run was given.
        rows: The length of its data, which could hold each of the stream's rows several times.
    """
    shuffles = (jax.random.fold_in(jax.random.split(key)[1], k) for k in range(steps))
    order = np.concatenate([jax.random.permutation(k, rows) for k in shuffles]) % run.stream.n
    stream = _Listed(run.stream.key, rows, min(rows, run.stream.size), order)
    loop, start = dataclasses.replace(run, stream=stream).compiled(params)
    starts = (start._replace(cursor=stream.cursor(k * steps, 0)) for k in range(_KEYS))
    return np.array([loop.stretch(state, steps)[1][:, 0] for state in starts])


def ends_alike(loop: Loop, state: NoisyState, log: np.ndarray) -> bool:
    """Whether the objective at a stored point is near the last stored values, given its noise."""
    last = log[1 : int(state.step) + 1, 0][-3:]
    if len(last) < 3 or not np.isfinite(last).all():
        return True
    held = state._replace(step=np.int32(0), last=np.int32(-1))
    values = loop.stretch(held, _KEYS)[1][:, 0]
    room = 6 * values.std() + 3 * np.ptp(last) + 1e-3 * abs(last[-1])
    return not abs(values.mean() - last.mean()) > room


@dataclasses.dataclass(frozen=True)
class _Listed(Stream):
    order: Any = None

    def rows(self, passes: Array, place: Array, n: Array) -> Array:
        return jnp.asarray(self.order)[passes * n + place + jnp.arange(self.size)]


def _take(arrays: Iterator[np.ndarray], count: int) -> list[np.ndarray]:
    return [*itertools.islice(arrays, count)]


def _like(tree: Any, arrays: Iterator[np.ndarray]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), _take(arrays, len(jax.tree.leaves(tree))))
