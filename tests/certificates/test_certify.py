import dataclasses
import pickle
from fractions import Fraction
from functools import partial

import exact
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from pbjax import bounds, certify, certify_confusion, comparator_inverse
from pbjax.certificates import Ledger

POINT = (0.1, 5.0, 1000, 0.05)
SEEGER = partial(bounds.seeger, moment="n+1")


def reference(risk, delta, end=1):
    return exact.kl_inverse(risk, (5 + mpmath.log(1001 / mpmath.mpf(delta))) / 1000, end)


def test_is_float64_and_rounded_outward_whatever_the_caller_uses():
    risk = jnp.float32(0.1)
    certificate = certify(risk, jnp.float32(5), jnp.int32(1000), 0.05, bound=SEEGER)
    assert 0 <= certificate.bound - reference(float(risk), 0.05) < 1e-7
    assert not jax.config.jax_enable_x64
    assert (certificate.predictor, certificate.side, certificate.n) == ("gibbs", "upper", 1000)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(
    ("options", "statistics"),
    [
        ({}, {}),
        ({"side": "lower", "loss_range": (-1, 3)}, {}),
        ({"bound": "empirical_bernstein"}, {"variance": 0.1}),
        ({"bound": "split_kl"}, {"excess": 0.002}),
        ({"bound": lambda risk, kl, n, delta, credit: risk + 9 * (1 - credit)}, {"credit": 0.98}),
    ],
)
def test_narrow_statistics_give_no_tighter_bound_than_the_true_ones(dtype, options, statistics):
    def bound(cast, scale):
        given = {name: cast(x * scale) for name, x in statistics.items()}
        figures = cast(0.3 * scale), cast(900 * scale), 10**4, 0.05
        return certify(*figures, statistics=given, **options).bound

    for scale in np.linspace(0.99, 1.01, 7):
        gap = (bound(dtype, scale) - bound(float, scale)) * (-1 if "side" in options else 1)
        assert 0 <= gap < 20 * jnp.finfo(dtype).eps


def test_narrow_counts_and_ends_of_the_range():
    assert certify(jnp.bfloat16(1), 0, 100, 0.05).bound == 1
    assert certify(np.float16(2e-8), 0, 10**12, 0.05).bound > 2e-8
    assert 990 < certify(0.1, 0, jnp.bfloat16(1003), 0.05).n <= 1003
    for dtype, most in [(np.float32, 60_001), (jnp.bfloat16, 60_800)]:
        found = certify(dtype(0.60001), dtype(0), 10**5, 0.05, bound="test_set")
        assert 60_001 <= round(found.empirical_risk * 10**5) <= most and found.verify()


def test_a_narrow_confusion_matrix_gives_no_tighter_bounds():
    matrix = np.array([[0.4994, 0.1254], [0.0, 0.3752]])
    true, narrow = (certify_confusion(x, 0, 10**9, 0.05) for x in (matrix, jnp.bfloat16(matrix)))
    for k in range(2):
        assert 0 <= narrow.error[k].bound - true.error[k].bound < 0.02
        assert 0 <= true.precision[k].bound - narrow.precision[k].bound < 0.02


def test_choices_add_exactly_ln_k():
    certificate = certify(*POINT, bound=SEEGER, choices={"prior": 10, "width": 3})
    assert certificate.bound == pytest.approx(float(reference(0.1, 0.05 / 30)), rel=1e-12)
    assert (certificate.delta, certificate.kl) == (0.05, 5.0)


@pytest.mark.parametrize(("side", "end"), [("upper", 1), ("lower", 0)])
@pytest.mark.parametrize("candidates", [1, 4])
def test_a_sampled_risk_spends_both_shares_once(side, end, candidates):
    options = {"bound": partial(SEEGER, side=side), "choices": {"prior": candidates}}
    certificate = certify(0.1, 5, 1000, 0.025, draws=2000, delta_mc=0.01, **options)
    corrected = exact.kl_inverse(0.1, mpmath.log(candidates / 0.01) / 2000, end)
    expected = reference(corrected, 0.025 / candidates, end)
    assert certificate.bound == pytest.approx(float(expected), rel=1e-11)
    assert (certificate.delta, certificate.side) == (0.035, side)
    assert certificate.ledger.shares == {"bound": 0.025, "monte_carlo": 0.01}
    assert certificate.verify()


def test_one_draw_is_not_taken_for_the_empirical_risk():
    assert certify(0.0, 0, 10**6, 0.05, draws=1, delta_mc=0.01).bound > 0.99


def test_a_ledger_never_spends_more_than_its_total():
    rng = np.random.default_rng(0)
    for a, b, k in zip(*rng.integers(1, 400, (3, 300)).tolist(), strict=True):
        ledger = Ledger({"bound": a / 1000, "monte_carlo": b / 1000}, {"prior": k})
        spent = k * sum(Fraction(ledger.delta(share)) for share in ledger.shares)
        assert ledger.total == (a + b) / 1000
        assert 1 - 1e-14 < spent / Fraction(ledger.total) <= 1


def test_a_fixed_parameter_is_recorded_and_listed_as_an_assumption():
    certificate = certify(*POINT, bound=partial(bounds.catoni, c=jnp.float32(0.5)))
    assert certificate.bound == pytest.approx(0.14320309, abs=1e-8)
    assert (certificate.theorem, certificate.parameters) == ("catoni", {"c": 0.5})
    assert any(line.startswith("c was fixed") for line in certificate.assumptions)


def test_a_custom_bound_has_no_second_route_even_under_a_known_name():
    def seeger(risk, kl, n, delta):
        radius = (kl + jnp.log(2 * jnp.sqrt(n) / delta)) / n
        return comparator_inverse(lambda q, p: 2 * (p - q) ** 2, risk, radius)

    certificate = certify(*POINT, bound=seeger, choices={"prior": 2})
    expected = 0.1 + np.sqrt((5 + np.log(4 * 1000**0.5 / 0.05)) / 2000)
    assert certificate.bound == pytest.approx(expected, rel=1e-12)
    assert certificate.verify().status == "no second route" and not certificate.verify()


def test_a_vacuous_bound_is_clipped_and_says_so():
    certificate = certify(0.1, np.inf, 1000, 0.05, bound=bounds.mcallester)
    assert certificate.bound == 1 and certificate.vacuous and "vacuous" in str(certificate)
    assert not certify(*POINT).vacuous


def test_is_immutable_hashable_and_survives_a_copy():
    certificate = certify(*POINT, choices={"prior": 2})
    with pytest.raises(dataclasses.FrozenInstanceError):
        certificate.bound = 0
    with pytest.raises(TypeError, match="cannot be changed"):
        certificate.ledger.choices["prior"] = 1
    assert {pickle.loads(pickle.dumps(certificate))} == {certificate}


def test_printed_digits_are_rounded_outward():
    assert "at least 95%" in str(certify(*POINT))
    assert "at most 0.1521." in str(certify(*POINT))  # 0.152001
    assert "at least 0.06036." in str(certify(*POINT, bound=partial(bounds.seeger, side="lower")))
    assert "at least 99.99999999%" in str(certify(0.1, 5, 1000, 1e-30))


def test_a_bound_may_be_named():
    assert certify(*POINT, bound="mcallester") == certify(*POINT, bound=bounds.mcallester)


@pytest.mark.parametrize(
    ("bound", "options", "words"),
    [
        (bounds.test_set, {}, "the loss is 0 or 1"),
        (bounds.chromatic, {}, "jointly independent"),
        (bounds.mmd, {}, "this one kernel"),
        (bounds.martingale_hoeffding, {}, "root mean square"),
        (bounds.martingale_bernstein, {"statistics": {"variance": 0.1}}, "more than increment"),
        (partial(bounds.quadratic_loss, size=1), {}, "at most size examples"),
        (bounds.anytime, {"draws": 10, "delta_mc": 0.01}, "one n only"),
        (partial(bounds.martingale_kl, anytime=True), {"draws": 10, "delta_mc": 0.01}, "one n"),
    ],
)
def test_assumptions_name_what_the_theorem_needs(bound, options, words):
    assert words in " ".join(certify(0.1, 0, 1000, 0.05, bound=bound, **options).assumptions)


def test_names_stay_text():
    certificate = certify(*POINT, choices={"<script>\x1b[2J": 2})
    assert "&lt;script&gt;" in certificate._repr_html_()
    assert "<script>" not in certificate._repr_html_()
    assert "\x1b" not in str(certificate)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"risk": np.nan}, "risk must be in"),
        ({"risk": [0.1, 0.2]}, "risk must be one number"),
        ({"kl": np.nan}, "kl must be"),
        ({"n": 10.5}, "n must be a whole number"),
        ({"delta": 1}, "delta must be"),
        ({"draws": 100}, "go together"),
        ({"delta_mc": 0.01}, "go together"),
        ({"draws": 100, "delta_mc": 0.95}, "total less than 1"),
        ({"choices": {"prior": 0}}, "choices.'prior'. must be"),
        ({"choices": 3}, "choices must map names"),
        ({"choices": {"prior": 10**400}}, "underflows"),
        ({"bound": 0.05}, "bound must be a function"),
        ({"bound": lambda risk, n, kl, delta: 1.0}, "in that order, not risk, n, kl"),
        ({"bound": "seger"}, "bound must be one of"),
        ({"bound": bounds.seeger_objective}, "for training"),
        ({"bound": bounds.pick_to_learn}, "needs kl = 0"),
        ({"bound": lambda *_: jnp.nan}, "the bound's value must be"),
        ({"bound": lambda *_: 0.01}, "below the risk"),
        ({"bound": lambda *_: jnp.float32(0.5)}, "needs float64"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify(**dict(zip(["risk", "kl", "n", "delta"], POINT, strict=True)) | change)


def test_refuses_to_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda risk: certify(risk, 5, 1000, 0.05))(0.1)
