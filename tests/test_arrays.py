"""Half precision is read exactly, and what a mask hides is never used."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pbjax as pb
from pbjax.estimators import CoClustering, MinCqClassifier, PACBayesClassifier, PACBayesRegressor
from pbjax.models import bandits, coclustering, density, finite, linear, neural
from pbjax.posteriors import Gaussian

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.integers(-100, 100, (80, 3)) / 32  # every half-precision type holds these
Y, PAIRS, HALVES = 1 * (X[:, 0] > 0), RNG.integers(20, size=(80, 2)), np.full(80, 0.5)
ESTIMATORS = [PACBayesClassifier, PACBayesRegressor, MinCqClassifier]
NARROW = {
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(jnp.bfloat16),
    "JAX's bfloat16": lambda x: jnp.asarray(x, jnp.bfloat16),
    "a table of float16": lambda x: pd.DataFrame(x.astype(np.float16)) if x.ndim > 1 else x,
}


def masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) % 7 == 3)


def assert_same_fit(kind, given, plain):
    found, expected = kind().fit(*given), kind().fit(*plain)
    assert found.certificate_ == expected.certificate_
    np.testing.assert_array_equal(np.float64(found.predict(given[0])), expected.predict(plain[0]))


@pytest.mark.slow
@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_half_precision_fits_as_its_values_do(kind, narrow):
    assert_same_fit(kind, [NARROW[narrow](x) for x in (X, Y)], (X, Y))


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("inputs", [X, np.int32(32 * X)], ids=["floats", "integers"])
def test_a_masked_input_is_missing(kind, inputs):
    gaps = np.where(masked(inputs).mask, np.nan, inputs)
    assert_same_fit(kind, (masked(inputs), Y), (gaps, Y))


def test_masked_text_is_missing():
    words = np.where(X[:, :1] > 0, "up", "down")
    gaps = np.where(masked(words).mask, None, words)
    assert_same_fit(MinCqClassifier, (masked(words), Y), (gaps, Y))


REFUSALS = {
    "labels": lambda: PACBayesClassifier().fit(X, masked(Y)),
    "a column of targets": lambda: PACBayesRegressor().fit(X, masked(X[:, :1])),
    "groups": lambda: PACBayesClassifier().fit(X, Y, groups=masked(np.arange(80))),
    "identifiers": lambda: CoClustering((2, 2), labels=(0, 1)).fit(masked(PAIRS), Y),
    "entries": lambda: coclustering.Ratings(masked(PAIRS), Y, shape=(20, 20), labels=(0, 1)),
    "a kernel's rows": lambda: linear.svm_grid(masked(X), Y),
    "losses": lambda: finite.select(masked(1.0 * (X > 0))),
    "points": lambda: density.certify_kde(masked(X), 1.0, width=1.0),
    "rewards": lambda: bandits.certify_policy([[0.5, 0.5]], 0 * Y, Y, masked(HALVES), HALVES),
    "a network's rows": lambda: neural.certify_draw(
        lambda w, x: x @ w, Gaussian(np.ones(3)), Gaussian(0.0), masked(X), Y, key=KEY
    ),
    "risks": lambda: pb.bounds.seeger(masked(HALVES), 1, 100, 0.05),
    "an axis": lambda: pb.sweep(lambda a, delta: a, posteriors={"a": masked(HALVES)}, delta=0.05),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_where_nothing_may_be_missing_a_mask_is_refused(name):
    with pytest.raises(ValueError, match=r"is missing \(masked\) at index"):
        REFUSALS[name]()
