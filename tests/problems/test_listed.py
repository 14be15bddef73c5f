import itertools

import numpy as np
from scipy import stats

import pbjax as pb


def test_the_weights_of_whole_numbers_total_at_most_one():
    steps, one = np.arange(-40, 41), pb.Listed.integers()
    weights = np.exp([-one._nats(k) for k in steps])
    np.testing.assert_allclose(weights, np.diff(stats.cauchy.cdf(np.arange(-40.5, 41), scale=2)))
    assert one._nats(-1) < np.inf == pb.Listed.integers(lowest=0)._nats(-1)
    two = pb.Listed.integers(shape=(2,), scale=(0.1, 1.0))
    assert 0.98 < sum(np.exp(-two._nats(np.array(k))) for k in itertools.product(steps, steps)) < 1
