"""What models share: array padding, the prior's data split, betting bounds, and fingerprints."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy.special import betainccinv

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax._rows import Counted, Rows
from pbjax.certificates import Certificate, Claim, Evidence, Ledger
from pbjax.predictors import Predictor

_BLOCK = 1024  # rows
_STAKES = 1 / (1 + np.geomspace(1e-3, 1e3, 61))
_FRACTIONS = (0.6, 0.7, 0.8)
_WORTH_A_FIT = 0.98  # of the bound that is expected without one


class Fingerprints(NamedTuple):
    """Stands in a file for classifiers that are code: a digest of each one's predictions."""

    digests: tuple[str, ...]

    @classmethod
    def of(cls, predictions: Iterable[np.ndarray]) -> Self:
        texts = (json.dumps(labels.tolist(), default=str) for labels in predictions)
        return cls(tuple(hashlib.sha256(text.encode()).hexdigest() for text in texts))


def rounded_size(count: int) -> int:
    """The next number from `count` up that is 4, 5, 6 or 7 times a power of 2."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


def pad_to(array: np.ndarray, *lengths: int) -> np.ndarray:
    """Pad the leading dimensions of `array` with zeros, up to `lengths`."""
    shape = (*lengths, *array.shape[len(lengths) :])
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def in_blocks(fn: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Apply `fn` to the rows in float64, in blocks of one size, so that it compiles only once."""
    n = len(arrays[0])
    places = np.arange(-(-n // _BLOCK) * _BLOCK).reshape(-1, _BLOCK) % n
    with float64():
        parts = [jax.device_get(fn(*(array[block] for array in arrays))) for block in places]
    return jax.tree.map(lambda *results: np.concatenate(results)[:n], *parts)


def best_cut(n: int, cut: int, error: float, excess: float, delta: float) -> int:
    """How many of n examples a classifier should learn from, if the rest give its test-set bound.

    Its true error on m examples is taken to lie c/m above its limit. If the estimates come from the
    first `cut` examples alone, the others stay independent of the answer, which so costs no δ.

    Args:
        n: The number of examples in all.
        cut: The number that it has learned from so far, which is also the least answer.
        error: An estimate of its true error after learning from `cut` examples.
        excess: An estimate of c/`cut`.
        delta: The bound's probability of failure.
    """
    cuts = np.array([cut, *(max(cut, int(fraction * n)) for fraction in _FRACTIONS)])
    errors = (n - cuts) * (error - np.clip(excess, 0, error) * (1 - cut / cuts))
    expected = betainccinv(errors + 1, n - cuts - errors, delta)
    return int(cuts[expected.argmin()]) if expected.min() < _WORTH_A_FIT * expected[0] else cut


def best_stake(expected: np.ndarray, n: int, delta: float, *, by_squares: bool = False) -> float:
    """Choose the λ that minimises the bound `fixed_stake` for n losses like those in `expected`.

    The losses lie in [0, 1]. A loss of 1 is added at a tenth of a row's weight, in case new rows
    are worse. `by_squares` tunes the looser form of the bound that takes the mean squared loss.
    """
    losses, weights = np.append(expected, 1), np.append(np.ones_like(expected), 0.1)
    stakes = _STAKES[:, None]
    growth = np.log1p(-stakes * losses)
    if by_squares:
        growth = (stakes + np.log1p(-stakes)) * losses**2 - stakes * losses
    limits = -np.expm1(growth @ weights / weights.sum() + np.log(delta) / n) / _STAKES
    return float(_STAKES[limits.argmin()])


def certify_bet(
    claim: Claim, losses: np.ndarray, rows: Rows, expected: np.ndarray, ledger: Ledger
) -> Certificate:
    """Certify one fixed predictor by the bound `fixed_stake`, from its losses in [0, 1] on `rows`.

    The predictor was chosen without these rows. So were the `expected` losses, which set the stake.
    """
    # A posterior with all of its mass on one predictor is its own mean.
    name = claim.predictor.name
    predictor = Predictor(name, uses="draws" if name.endswith("gibbs") else "average")

    def certify(counted: Counted) -> Certificate:
        own, stake = losses[counted.rows], best_stake(expected, counted.n, ledger.total)
        if counted.groups is not None:
            own = np.bincount(counted.groups, own) / np.bincount(counted.groups)
        curvatures = (np.log1p(-stake * own) + stake * own) / (np.log1p(-stake) + stake)
        evidence = Evidence(own.mean(), 0, {"curvature": curvatures.clip(0, 1).mean()})
        bound = functools.partial(bounds.fixed_stake, lam=stake)
        return claim.but(n=counted.n, bound=bound, predictor=predictor).certify(evidence, ledger)

    return rows.certified(certify)
