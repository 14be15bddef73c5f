"""What a bound claims is on record, and its arguments reach it by name."""

import dataclasses
import re
from functools import partial

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import bounds, certify, sweep
from pbjax.certificates import _theorems

POINT = (0.1, 5.0, 1000, 0.01)


def test_every_bound_has_its_own_record():
    assert set(_theorems.THEOREMS) == set(bounds.__all__)


def test_a_bound_without_a_record_is_neither_issued_nor_verified(monkeypatch):
    bound = partial(bounds.transductive, unlabelled=100)
    certificate = certify(*POINT, bound=bound)
    monkeypatch.delitem(_theorems.THEOREMS, "transductive")
    with pytest.raises(ValueError, match="no record of what it claims"):
        certify(*POINT, bound=bound)
    assert certificate.verify().status == "failed"


def total(risk, kl, n, delta, task_kl):
    return risk + (kl + 10 * task_kl - jnp.log(delta)) / n


SIGNATURES = [
    total,
    lambda risk, task_kl, kl, n, delta: total(risk, kl, n, delta, task_kl),
    lambda risk, kl, task_kl, n, delta, /: total(risk, kl, n, delta, task_kl),
    lambda risk, kl, n, delta, *, task_kl: total(risk, kl, n, delta, task_kl),
    lambda risk, kl, n, delta, task_kl=0.0: total(risk, kl, n, delta, task_kl),
    lambda risk, task_kl, kl, n, delta=0.5: total(risk, kl, n, delta, task_kl),
    lambda risk, kl, n, task_kl=0.0, delta=0.5: total(risk, kl, n, delta, task_kl),
    lambda risk, *, task_kl, delta, n, kl: total(risk, kl, n, delta, task_kl),
    lambda q, task_kl, d, m, p: total(q, d, m, p, task_kl),
    lambda q, d, m, delta, task_kl: total(q, d, m, delta, task_kl),
]


@pytest.mark.parametrize("bound", SIGNATURES, ids=range(len(SIGNATURES)))
def test_statistics_are_matched_by_name(bound):
    expected = 0.1 + (5 + 20 + np.log(100)) / 1000
    found = certify(*POINT, bound=bound, statistics={"task_kl": 2.0})
    assert found.bound == pytest.approx(expected, rel=1e-12)
    cell = {"risk": 0.1, "kl": 5.0, "n": 1000, "task_kl": 2.0}
    best = sweep(lambda delta: cell, bound=bound, delta=0.01).best()
    assert (best.value, best.certificate.bound) == pytest.approx((expected, expected), rel=1e-6)


def test_delta_never_lands_in_another_option():
    def bound(risk, kl, n, scale=1.0, delta=0.5):
        return risk + scale * (kl - jnp.log(delta)) / n

    assert certify(*POINT, bound=bound).bound == pytest.approx(0.1 + (5 + np.log(100)) / 1000)
    with pytest.raises(ValueError, match="delta is given to a bound"):
        certify(*POINT, bound=partial(bound, delta=0.9))


def test_a_missing_or_strange_statistic_is_named():
    with pytest.raises(ValueError, match=r"needs the statistics \['task_kl'\], got \['other'\]"):
        certify(*POINT, bound=total, statistics={"other": 2.0})
    with pytest.raises(ValueError, match="needs no further statistics"):
        certify(*POINT, statistics={"moment": 2.0})
    assert certify(*POINT, bound=lambda *usual: total(*usual, 0)).bound < 0.11


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_statistic_that_rounding_took_out_of_range_counts_as_its_end(wrap):
    with_slopes = wrap(jax.value_and_grad(bounds.seeger_objective, (0, 1)))
    assert with_slopes(0.3, -1e-7, 2000, 0.05) == with_slopes(0.3, 0.0, 2000, 0.05)
    assert with_slopes(-1e-8, 1.0, 2000, 0.05) == with_slopes(0.0, 1.0, 2000, 0.05)
    assert wrap(bounds.seeger)(1 + 2e-7, 1.0, 2000, 0.05) == 1
    spread = wrap(bounds.empirical_bernstein)
    assert spread(0.3, -1e-8, 1.0, 2000, 0.05) == spread(0.3, 0.0, 1.0, 2000, 0.05)
    assert np.isnan(jax.jit(bounds.seeger)(0.3, -0.01, 2000, 0.05))


def test_a_certificate_records_that_end():
    assert certify(-1e-12, -1e-7, 2000, 0.05) == certify(0.0, 0.0, 2000, 0.05)
    spread = partial(certify, *POINT, bound="empirical_bernstein")
    assert spread(statistics={"variance": -1e-17}) == spread(statistics={"variance": 0.0})
    with pytest.raises(ValueError, match="kl must be at least 0"):
        certify(0.3, -0.01, 2000, 0.05)


@pytest.mark.parametrize(("side", "end"), [("upper", 1), ("lower", 0)])
def test_a_sampled_risk_prints_with_its_correction(side, end):
    bound = partial(bounds.seeger, side=side)
    certificate = certify(0.1, 5.0, 1000, 0.04, draws=100, delta_mc=0.01, bound=bound)
    for text in (repr(certificate), certificate._repr_html_()):
        shown = re.search(r"0\.1 \(sampled; (\S+) once corrected for its 100 draws\)", text)[1]
        outward = (float(shown) - exact.kl_inverse(0.1, np.log(100) / 100, end)) * (2 * end - 1)
        assert 0 <= outward < 1e-4
    assert "unknown" in repr(dataclasses.replace(certificate, ledger=certify(*POINT).ledger))
