"""Co-clustering: speed against SciPy's sparse products, and growth with the number of ratings."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from scipy import sparse, special

from benchmarks.measure import at_most, once, peak_gb, warm
from pbjax.estimators import CoClustering
from pbjax.models.coclustering import Ratings, block_updates, gibbs_risk, initial_clusterings

_LABELS, _BETA = np.arange(1, 6), 2.0


def speed(_: Path | None) -> None:
    """80 updates of 50 × 50 clusters, on 80,000 ratings of a table as large as MovieLens 100K."""
    shape = (943, 1682)
    pairs, values = _synthetic(80_000, shape)
    ratings = Ratings(pairs, values, shape=shape, labels=_LABELS)
    start = next(initial_clusterings(ratings, (50, 50), key=jax.random.key(0)))
    (rows, columns), cells = jax.tree.map(np.asarray, start.probabilities())
    tallies = [_tallies(pairs[:, order], values) for order in ([0, 1], [1, 0])]
    theirs, their_risk = warm("SciPy", lambda: _scipy(tallies, [rows, columns], cells, 80), 7)
    ours, found = warm(
        "pbjax", lambda: block_updates(start, ratings, _BETA, steps=80, hard_cells=True), 7
    )
    print(f"risks reached: {their_risk:.5f} and {gibbs_risk(found, ratings):.5f}")
    at_most("time, relative to SciPy", ours / theirs, 1)


def size(_: Path | None) -> None:
    """Whole fits of 10⁶ and 10⁷ ratings, in a process of its own for its peak memory."""
    subprocess.run([sys.executable, "-m", __name__], cwd=Path(__file__).parents[1], check=True)


def _synthetic(n: int, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Ratings from biases and tastes. As in real tables, a few items have most of them."""
    rng, ends, scores = np.random.default_rng(0), [], []
    for items in shape:
        popularity = rng.lognormal(size=items)
        ends.append(rng.choice(items, n, p=popularity / popularity.sum()).astype(np.int32))
        scores.append(rng.normal(0, 0.5, (2, items)).astype(np.float32)[:, ends[-1]])
    means = 3.5 + scores[0][0] + scores[1][0] + 2 * scores[0][1] * scores[1][1]
    return np.column_stack(ends), np.clip(np.round(rng.normal(means, 0.7)), 1, 5).astype(np.int8)


def _tallies(pairs: np.ndarray, values: np.ndarray) -> sparse.csr_array:
    """From the other axis's items to (item, label)."""
    places = pairs[:, 0] * len(_LABELS) + values - 1, pairs[:, 1]
    shape = (pairs[:, 0].max() + 1) * len(_LABELS), pairs[:, 1].max() + 1
    return sparse.csr_array((np.ones(len(pairs), np.float32), places), shape)


def _scipy(
    tallies: list[sparse.csr_array], sides: list[np.ndarray], cells: np.ndarray, steps: int
) -> float:
    """The same updates in float32, with as few products: two sparse and three dense in a step."""
    loss = abs(_LABELS[:, None] - _LABELS).astype(np.float32) / 4
    for _ in range(steps):
        for axis, order in enumerate([(2, 1, 0), (2, 0, 1)]):
            sums = (tallies[axis] @ sides[1 - axis]).reshape(len(sides[axis]), -1)
            costs = sums @ (cells @ loss).transpose(order).reshape(sums.shape[1], -1)
            logits = np.log(sides[axis].mean(axis=0)) - _BETA * costs
            logits -= logits.max(axis=1, keepdims=True)
            sides[axis] = special.softmax(np.maximum(logits, -39), axis=1)  # no slow subnormals
        losses = (sums.T @ sides[1]).reshape(-1, *cells.shape[:2]).transpose(1, 2, 0) @ loss
        cells = np.eye(len(loss), dtype=np.float32)[losses.argmin(axis=-1)]
    return float(np.vdot(cells, losses) / tallies[0].sum())


def _fit(n: int) -> float:
    """The seconds for one run of 80 updates with its certificate, on a table that grows with n."""
    shape = (n // 150, n // 1000)
    model = CoClustering((50, 50), shape=shape, beta=_BETA, restarts=1, steps=80, random_state=0)
    entries = _synthetic(n, shape)
    seconds, _ = once(lambda: model.fit(*entries).cells_)
    print(f"{n:,} ratings: {seconds:.3g} s, certified error {model.certificate_.bound:.4f}")
    return seconds


if __name__ == "__main__":
    _, small, large = _fit(10**6), _fit(10**6), _fit(10**7)  # the first compiles
    at_most("time for each rating at 10⁷, compiling included, over 10⁶", large / small / 10, 1.5)
    at_most("peak memory in GB", peak_gb(), 4)
