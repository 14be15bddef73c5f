"""Checks that an initial network has not seen the bound's rows, which no KL would account for."""

import functools
import math
import operator
from typing import Any

import jax
import numpy as np

from pbjax._jaxpr.compilation import compile_for
from pbjax._jaxpr.programs import Program, opened
from pbjax._numerics.arrays import is_key
from pbjax._numerics.checks import is_traced
from pbjax._rows import Rows
from pbjax._rows.leaks import require_unseen
from pbjax.models._networks.choice import statistics_in
from pbjax.models._networks.network import Network

_SHUFFLES, _ROWS, _BATCH, _DEVIATIONS = 3000, 2048, 32, 3
_LARGE_LEAF, _TRIALS = 2**16, 20


def require_fresh_start(network: Network, rows: Rows, *, held_out: bool = False) -> None:
    """Raise if the initial network holds the rows or, unless it is `held_out`, looks trained."""
    require_rows_outside(network, rows)
    if not held_out:
        require_fresh_statistics(network)
        _require_untrained(network, rows)


def _require_untrained(network: Network, rows: Rows) -> None:
    """Raise if the network beats chance, and all shuffles of its weights.

    Weights drawn i.i.d. within each array are exchangeable with their shuffles, so on any rows at
    most about 1 in `_SHUFFLES` untrained networks is refused. If shuffling the weights never brings
    the accuracy down to chance, other arrays that the network uses, such as a backbone that
    `apply_fn` closes over, are shuffled too.
    """
    inputs, labels = rows.data
    rng, size = np.random.default_rng(0), min(_BATCH, len(labels))
    some = rng.permutation(len(labels))[:_ROWS]
    batches = np.resize(some, (-(-len(some) // size), size))  # the last is filled up
    x, y = [jax.tree.map(operator.itemgetter(batch), inputs) for batch in batches], labels[batches]
    start, of_batch = network.weights, jax.vmap(network.predicted_class, (None, 0))
    held, run = opened(Program.of(of_batch, start, x[0]))
    whole = jax.device_get(start), [each if is_key(each) else np.asarray(each) for each in held]
    compiled = compile_for(
        lambda arrays, batch: run(*arrays[1], *jax.tree.leaves((arrays[0], batch)))[0], whole, x[0]
    )

    def beats_guessing(arrays: Any) -> bool:
        classes = np.array([compiled(arrays, batch) for batch in x])
        chance = sum(np.mean(classes == label) * np.mean(y == label) for label in np.unique(y))
        spread = math.sqrt(max(0, chance * (1 - chance)) / y.size)
        return bool(np.mean(classes == y) > chance + _DEVIATIONS * spread)

    def does_as_well(arrays: Any) -> bool:
        """Whether `arrays` err no more than the network's own weights. Stops if clearly worse."""
        behind = differing = 0
        for batch, truth, own in zip(x, y, is_right, strict=True):
            other = np.asarray(compiled(arrays, batch)) == truth
            behind, differing = behind + own.sum() - other.sum(), differing + np.sum(own != other)
            if behind > _DEVIATIONS * math.sqrt(differing):
                return False
        return behind <= 0

    def shuffle(*, with_held: bool) -> Any:
        moved = functools.partial(jax.tree.map, functools.partial(_shuffled, rng))
        return jax.device_put((moved(whole[0]), moved(whole[1]) if with_held else given[1]))

    if not beats_guessing(given := jax.device_put(whole)):
        return
    is_right = np.array([compiled(given, batch) for batch in x]) == y
    lies_elsewhere = all(beats_guessing(shuffle(with_held=False)) for _ in range(_TRIALS))
    if not any(does_as_well(shuffle(with_held=lies_elsewhere)) for _ in range(_SHUFFLES)):
        raise ValueError(
            f"params are trained: they err on {1 - is_right.mean():.1%} of these rows, fewer than "
            f"{_SHUFFLES:,} shuffles of their weights do. If they saw any of the rows, start from "
            "fresh params, or use certify_holdout on new rows. If not, pass held_out=True"
        )


def require_rows_outside(network: Network, rows: Rows) -> None:
    """Raise if `apply_fn` closes over these rows, which its certificate is to count."""
    first = jax.tree.map(lambda leaf: leaf[0], rows.data)
    program = Program.of(lambda own, row: network.alone(own, row[0]), network.weights, first)
    require_unseen(program, rows)


def _shuffled(rng: np.random.Generator, leaf: np.ndarray) -> np.ndarray:
    """Randomly permute an array's entries. A large one is rolled, which is far quicker."""
    if is_key(leaf):
        return leaf
    if leaf.size > _LARGE_LEAF:
        return np.roll(leaf, rng.integers(leaf.size))
    return rng.permutation(leaf.ravel()).reshape(leaf.shape)


def require_fresh_statistics(network: Network) -> None:
    """Raise if running statistics are not all zeros or ones, since they have then seen rows."""
    for name in sorted(statistics_in(network)):
        leaf = network.leaves[name]
        if is_traced(leaf) or not (
            np.unique(leaf).tolist() in ([0], [1], []) or _is_spectral(name, leaf)
        ):
            raise ValueError(
                f"the running statistics in {name!r} are not known to be fresh, and no KL pays for "
                "them. If they saw any of these rows, compute them on others. If not, pass "
                "held_out=True"
            )


def _is_spectral(name: str, leaf: Any) -> bool:
    """Whether an array is likely the state of spectral normalisation's power iteration."""
    is_named = name.removesuffix("/value").endswith(("/u", "/sigma", "'u')", "'sigma')"))
    return is_named or math.isclose(np.linalg.norm(np.asarray(leaf, float)), 1, abs_tol=1e-6)
