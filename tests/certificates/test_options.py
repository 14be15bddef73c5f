"""`certify` on another scale, from below, at several δ, and with a certificate as its risk."""

import dataclasses
import json
import math
from functools import partial

import exact
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import Certificate, bounds, certify
from pbjax.certificates._theorems import THEOREMS

POINT = (5.0, 1000, 0.05)


def seeger(risk, kl, n, delta, end=1):
    xi = math.sqrt(math.pi * n / 2) * math.exp(1 / (12 * n)) + 2 / 3
    return float(exact.kl_inverse(risk, (kl + math.log(xi / delta)) / n, end))


@pytest.mark.parametrize(("side", "end"), [("upper", 1), ("lower", 0)])
def test_a_range_sets_the_scale_of_the_risk_and_the_bound(side, end):
    found = certify(2.0, *POINT, loss_range=(-2, 8), side=side, quantity="delay", units="seconds")
    assert found.bound == pytest.approx(10 * seeger(0.4, *POINT, end) - 2, rel=1e-10)
    assert found.empirical_risk == pytest.approx(2) and found.verify()
    assert "true delay" in repr(found) and "(seconds)" in repr(found)


def test_a_variance_is_in_squared_units():
    spread = partial(certify, bound="empirical_bernstein")
    scaled = spread(0.04, *POINT, loss_range=(0, 0.1), statistics={"variance": 1e-4})
    unit = spread(0.4, *POINT, statistics={"variance": 0.01})
    assert scaled.bound == pytest.approx(unit.bound / 10, rel=1e-10)


REFLECTED = [k for k, t in THEOREMS.items() if t.general and not t.lower and not t.statistics]
REFLECTED = [name for name in REFLECTED if name not in ("beta_mixing", "sub_gamma")]
REFLECTED += ["u_statistic", partial(bounds.beta_mixing, beta=1e-6)]


@pytest.mark.parametrize("bound", REFLECTED)
def test_a_lower_bound_is_the_upper_one_of_the_shortfall(bound):
    given = {"bound": bound, "draws": 5000, "delta_mc": 0.01}
    lower, upper = certify(0.75, *POINT, side="lower", **given), certify(0.25, *POINT, **given)
    assert 0 <= 1 - upper.bound - lower.bound < 1e-11 and lower.verify()
    assert Certificate.from_json(lower.to_json()) == lower and "reflected" in repr(lower)
    assert not dataclasses.replace(lower, parameters={}).verify()
    assert certify(0.001, 500, 1000, 0.05, side="lower", bound=bound).verify()


def test_a_users_lower_bound():
    def hoeffding(risk, kl, n, delta):
        return risk - jnp.sqrt((kl - jnp.log(delta)) / (2 * n))

    found = certify(0.5, *POINT, bound=hoeffding, side="lower")
    assert found.bound == pytest.approx(0.5 - math.sqrt((5 + math.log(20)) / 2000))
    assert (
        found.verify().status == "no second route" and "valid lower bound" in found.assumptions[-1]
    )
    assert certify(0.01, *POINT, bound=hoeffding, side="lower").vacuous
    with pytest.raises(ValueError, match="is it a lower bound"):
        certify(0.5, *POINT, bound=lambda risk, kl, n, delta: risk + 0.1, side="lower")


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_several_deltas_give_a_certificate_each(kind):
    found = certify(0.1, 5.0, 1000, kind([0.05, 0.001]))
    assert found == [certify(0.1, 5.0, 1000, delta) for delta in (0.05, 0.001)]


def two_levels():
    return certify(certify(0.1, 5 + 100 * 2, 100 * 50, 0.025), 5, 100, 0.025)


def test_a_certificate_may_be_the_risk_of_another():
    found = two_levels()
    seen = seeger(0.1, 205, 5000, 0.025)
    assert found.bound == pytest.approx(seeger(seen, 5, 100, 0.025), rel=1e-10)
    assert (found.delta, found.n, found.kl, found.empirical_risk) == (0.05, 100, 5, 0.1)
    assert Certificate.from_json(found.to_json()).verify()


def test_nesting_keeps_the_range_the_side_and_every_share():
    given = {"side": "lower", "loss_range": (-1, 2), "draws": 999, "delta_mc": 0.1 / 3}
    found = certify(certify(certify(1.3, 1, 900, 0.1 / 7, **given), 1, 300, 0.01), 1, 99, 0.01)
    assert (found.side, found.loss_range, found.draws) == ("lower", (-1, 2), 999)
    assert found.delta == pytest.approx(0.1 / 3 + 0.1 / 7 + 0.02, rel=1e-14)
    assert found.verify() and found.bound < found.parts["inner"].bound < 1.3


def test_a_nested_certificate_fails_if_its_levels_are_cut_apart():
    whole = two_levels()
    outer = certify(0.1, 5, 100, 0.025)
    parts = {**whole.parts, "outer": outer}
    assert (
        "does not cover"
        in dataclasses.replace(whole, parts=parts, bound=outer.bound).verify().reason
    )
    cheap = dataclasses.replace(whole, ledger=outer.ledger, delta=0.025)
    assert "more than its share" in cheap.verify().reason
    with pytest.raises(ValueError, match="does not verify"):
        certify(dataclasses.replace(outer, bound=0.11), *POINT)


def test_nesting_has_an_end_that_files_share():
    found = certify(0.1, 0, 10**6, 1e-3)
    for _ in range(16):
        found = certify(found, 0, 10**6, 1e-3)
    record = json.loads(found.to_json())
    assert Certificate.from_json(json.dumps(record)).verify()
    with pytest.raises(ValueError, match="at most 16 levels"):
        certify(found, 0, 10**6, 1e-3)
    deeper = record | {"parts": {"inner": {k: x for k, x in record.items() if k in vars(found)}}}
    with pytest.raises(ValueError, match="more than 16 levels"):
        Certificate.from_json(json.dumps(deeper))


@pytest.mark.parametrize(
    ("risk", "options", "message"),
    [
        (9, {"loss_range": (0, 8)}, "risk must be in loss_range"),
        (0.1, {"loss_range": (0, 2), "bound": "tandem"}, "takes no loss_range"),
        (0.1, {"side": "lower", "bound": "lever"}, "lever gives no lower bound"),
        (0.1, {"loss_range": (0, 2), "bound": "lever"}, "lever takes no loss_range"),
        (
            0.1,
            {"loss_range": (0, 0.1), "bound": partial(bounds.martingale_hoeffding, width=0.1)},
            "width is in the units of a loss in",
        ),
        (0.1, {"side": "both"}, "side must be one of"),
        (0.1, {"side": "upper", "bound": partial(bounds.seeger, side="lower")}, "side='lower' set"),
        (0.1, {"quantity": 3}, "quantity must be a name"),
        (
            0.1,
            {"side": "lower", "bound": "split_kl", "statistics": {"excess": 0}},
            "excess depends on where the loss starts",
        ),
        (two_levels(), {"side": "lower"}, "the same side"),
        (two_levels(), {"loss_range": (0, 2)}, "the same range"),
        (two_levels(), {"draws": 10, "delta_mc": 0.01}, "no statistics and no draws"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_misuse_is_named(risk, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify(risk, *POINT, **options)
