"""Pick-to-Learn: train on a few rows, add those on which the model errs most, and repeat.

The theorem needs one thing of this loop. Given the rows that end up picked or wrong, whether one
more row would change the outcome must be a matter of that row alone. So nothing here may look at
the other rows together: not at their mean loss, their positions, or how many of them are wrong.

A round picks one of any equal rows, and it makes no difference which. It picks a repeat of a picked
row only where the same input was picked with two labels, so that their numbers can settle it. If no
two draws share an input, the loop so does on copies of them what it does on the draws themselves.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from pbjax import bounds
from pbjax._numerics.checks import count
from pbjax._progress import progress_bar
from pbjax._rows import Counted, Rows
from pbjax._rows.groups import INDEPENDENT
from pbjax._rows.repeats import firsts
from pbjax.certificates import (
    ERROR_RATE,
    EXACT,
    Certificate,
    Claim,
    Evidence,
    Ledger,
    beside_constant,
    theorem_of,
)
from pbjax.models._fitting import rounded_size
from pbjax.models._networks.network import Apply, columns_of
from pbjax.models.compression._learners import Learner, learner_for
from pbjax.models.compression._result import CompressedModel
from pbjax.predictors import Predictor

_GROWTH = 32  # by default a round adds one row for each so many that are picked already
_SETTLED = (
    "The learner reads only the rows that it is given, and its model predicts each row by itself. "
    "Its settings, its start and any preprocessing outside it were fixed without these rows, but "
    "for the choices charged."
)


class _Stop(NamedTuple):
    """A round at which the loop may end, and its ledger."""

    classifier: Any
    picked: np.ndarray
    wrong: np.ndarray
    ledger: Ledger


def pick_to_learn(
    learner: Any,
    X: Any,
    y: Any,
    *,
    apply_fn: Apply | None = None,
    params: Any = None,
    held_out: bool = False,
    delta: float = 0.05,
    start: int = 10,
    batch: int | None = None,
    max_picked: int | None = None,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
    progress: bool = True,
) -> CompressedModel:
    """Train a classifier on as few of the rows as will make it right on the others, and certify it.

    The bound is a little above the share of rows that are picked or still wrong. Half of δ goes to
    the last round, and half to a list of earlier ones, which are better where labels are noisy.

    Args:
        learner: A scikit-learn classifier or pipeline, a `KernelLearner()`, or a function
            `learner(params, X, y)` that trains a network further on these rows and returns it.
        X: Independent rows. Any scaling that is fitted belongs inside the learner.
        y: Their labels. For a network they are numbered from 0.
        apply_fn: For a network, `apply_fn(params, x)` gives a batch's scores, rows × classes.
        params: For a network, a start that never saw these rows.
        held_out: Vouches that trained `params`, or a `FrozenEstimator` in the learner, never saw
            these rows. Without it they are refused.
        delta: The probability of failure.
        start: The number of different rows in the first round, which go by a hash of their content.
        batch: The most rows that a later round adds. The default is a 32nd of those picked so far.
        max_picked: The most rows to pick. The errors that are left then count in the bound. Noisy
            labels make the loop pick a share of all rows, so set this to limit time and memory.
        groups: "independent" vouches that rows are equal only by chance. The theorem has no room
            for real groups: give one row of each, picked at random.
        choices: The lists from which any setting was picked with these rows, and their sizes.
        progress: Whether a long run shows a bar.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from pbjax.models.compression import KernelLearner
        >>> found = pick_to_learn(KernelLearner(), *load_digits(return_X_y=True))
        >>> len(found.picked) < 200 and found.certificate.bound < 0.15
        True
    """
    ledger, start = Ledger.of(delta, choices=choices), count("start", start)
    batch = None if batch is None else count("batch", batch)
    if groups is not None and not (isinstance(groups, str) and groups == INDEPENDENT):
        raise ValueError(
            f'groups can only be "{INDEPENDENT}" here, since Pick-to-Learn counts single rows: '
            "give it one row of each group, picked at random, or use learn_code"
        )
    learner = learner_for(learner, X, y, apply_fn, params)
    if not (n := len(learner.y)):
        raise ValueError("y is empty: the bound needs at least one row")
    if not held_out:
        learner.require_fresh()
    most = n if max_picked is None else min(n, count("max_picked", max_picked))
    rows = Rows.labelled(learner.X, learner.y, groups=groups)
    best, least, counted = None, np.inf, np.inf

    def can_win(picked: np.ndarray) -> bool:
        """Whether a stop that has picked at least these rows could still beat the best one."""
        return len(picked) < counted or _certify(rows, picked, picked, _last(ledger)).bound < least

    for stop in _stops(learner, ledger, min(start, most), batch, most, progress, can_win):
        if (found := _certify(rows, stop.picked, stop.wrong, stop.ledger)).bound < least:
            best, least, counted = stop, found.bound, found.n * found.empirical_risk
    assert best is not None
    # The rounds may score with other rounding than `predict`, whose errors must count as well.
    errors = np.flatnonzero(best.classifier.predict(learner.X) != learner.y)
    certificate = _certify(rows, best.picked, np.r_[best.wrong, errors], best.ledger)
    return CompressedModel(
        certificate=beside_constant(certificate, learner.y, rows.weights),
        picked=best.picked,
        _classifier=best.classifier,
        _columns=columns_of(X),
    )


def _stops(
    learner: Learner,
    ledger: Ledger,
    start: int,
    batch: int | None,
    most: int,
    progress: bool,
    can_win: Callable[[np.ndarray], bool],
) -> Iterator[_Stop]:
    """The last round, and before it the first round to reach each of a list of sizes.

    It gives up at the first picks that `can_win` rejects. That may look at all rows, since it
    changes no stop: each has its own share of δ, whether or not it is reached.
    """
    hashes, inputs = _hashes(learner.X, learner.y)
    sizes = _listed_sizes(start, most)
    early = ledger.weighted("stopping early", 0.5).charging({"size": len(sizes)})
    picked, before = np.unique(hashes, return_index=True)[1][:start], 0
    with progress_bar(None, shown=progress, unit=" rows", desc="Picking") as bar:
        while can_win(picked):
            classifier, wrong, leads = learner.learn(picked)
            is_new = ~np.isin(wrong, picked)
            wrong, leads = wrong[is_new], leads[is_new]
            bar.set_postfix(wrong=len(wrong), refresh=False)
            bar.update(len(picked) - before)
            worst = wrong[np.lexsort((hashes[wrong], -leads))]
            known = inputs[picked][firsts(hashes[picked])]  # an input for each of its labels
            is_disputed = np.isin(inputs[worst], known[~firsts(known)])
            is_open = is_disputed | ~np.isin(hashes[worst], hashes[picked])
            worst = worst[is_open & firsts(hashes[worst])]
            if not len(worst) or len(picked) == most:
                yield _Stop(classifier, picked, wrong, _last(ledger))
                return
            if any(before < size <= len(picked) for size in sizes):
                yield _Stop(classifier, picked, wrong, early)
            more = min(batch or max(1, len(picked) // _GROWTH), most - len(picked))
            picked, before = np.append(picked, worst[:more]), len(picked)


def _listed_sizes(start: int, most: int) -> list[int]:
    sizes = [start]
    while (size := rounded_size(sizes[-1] + 1)) < most:
        sizes.append(size)
    return sizes


def _hashes(X: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row and one for its input, from that row's exact content alone."""
    tables = (
        part
        if isinstance(part, pd.DataFrame | pd.Series)
        else pd.DataFrame(_plain(part).reshape(len(y), -1), copy=False)
        for part in jax.tree.leaves((X, y))
    )
    each = pd.DataFrame(np.column_stack([_hash(table) for table in tables]))
    return _hash(each), _hash(each.iloc[:, :-1])


def _hash(table: pd.DataFrame | pd.Series) -> np.ndarray:
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def _plain(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # pandas lacks bfloat16


def _last(ledger: Ledger) -> Ledger:
    return ledger.weighted("picking to the end", 0.5)


def _certify(rows: Rows, picked: np.ndarray, wrong: np.ndarray, ledger: Ledger) -> Certificate:
    """The certificate from the picked and wrong rows. Among originals, equal errors count once."""
    claim = Claim(
        n=rows.n,
        bound=bounds.pick_to_learn,
        predictor=Predictor("deterministic"),
        quantity=ERROR_RATE,
        assumptions=(*rows.assumptions, _SETTLED, *theorem_of(bounds.pick_to_learn).further),
        rounding=EXACT,
    )

    def certify(counted: Counted) -> Certificate:
        kinds = np.arange(rows.n) if rows.copies is None or counted.n == rows.n else rows.copies
        size = len(picked) + len(np.setdiff1d(kinds[wrong], kinds[picked]))
        return claim.but(n=counted.n).certify(Evidence(min(1, size / counted.n)), ledger)

    return rows.certified(certify)
