"""`kl_variance` and `bet`, and the published bounds for language models."""

import itertools
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

from pbjax import bounds, certify
from pbjax.certificates import Claim, Evidence, Quantity

pytestmark = pytest.mark.usefixtures("x64")
BITS, TOKENS = math.log(2), 50257


def curvature(losses, shares, lam):
    return shares @ (np.log1p(-lam * losses) + lam * losses) / (math.log1p(-lam) + lam)


def best_bet(losses, shares, kl, n, delta):
    """The least ν − exp(mean ln(ν − loss) − c), with the exact regret of the bet."""
    c = (kl - math.log(delta * stats.binom.pmf(n, 2 * n, 0.5))) / n

    def at(log_gap):
        nu = 1 + math.exp(log_gap)
        return nu - math.exp(shares @ np.log(nu - losses) - c)

    return optimize.minimize_scalar(at, bounds=(-25, 8), options={"xatol": 1e-9})


def test_reference_values():
    assert float(bounds.kl_variance(0.1, 0.01, 5, 1000, 0.05)) == pytest.approx(0.12316761, 1e-7)
    losses, shares = -np.log(0.9 * np.array([0.5, 0.05, 0.001]) + 0.1 / TOKENS), [0.5, 0.3, 0.2]
    risk, top = shares @ losses, math.log(TOKENS / 0.1)
    given = {"bound": "kl_variance", "statistics": {"variance": shares @ (losses - risk) ** 2}}
    for low in (0.0, -math.inf):  # the lower limit plays no part
        found = certify(risk, 1e4, 10**6, 0.05, loss_range=(low, top), **given)
        assert found.bound == pytest.approx(3.13247452, abs=1e-8) and found.verify()


@pytest.mark.parametrize("seed", range(5))
def test_the_bet_is_its_formula_and_kl_variance_is_its_worst_case(seed):
    rng = np.random.default_rng(seed)
    losses, shares = 1 - rng.exponential(3.0**seed / 9, 6), rng.dirichlet(np.ones(6))
    risk, rest = shares @ losses, (7.0, 400, 0.05)
    best, variance = best_bet(losses, shares, *rest), shares @ (losses - risk) ** 2
    lam = 1 / (1 + math.exp(best.x))
    found = float(bounds.bet(risk, curvature(losses, shares, lam), *rest, lam=lam))
    assert found == pytest.approx(best.fun, abs=1e-8)
    w = variance / (variance + (1 - risk) ** 2)
    worst = best_bet(np.array([risk - variance / (1 - risk), 1]), np.array([1 - w, w]), *rest).fun
    assert found < float(bounds.kl_variance(risk, variance, *rest)) == pytest.approx(worst, 1e-7)


def test_kl_variance_of_a_coin_is_the_anytime_bound():
    risk = np.array([0, 0.01, 0.5, 1])
    found = bounds.kl_variance(risk, risk * (1 - risk), 3, 200, 0.05)
    np.testing.assert_allclose(found, bounds.anytime(risk, 3, 200, 0.05), rtol=1e-12)


@pytest.mark.parametrize("values", [(1, 0.2, 0), (1, -1, -30), (0.9, 0.8, -4)])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_kl_variance_covers_every_law_on_three_points(values, is_sampled):
    values, n, delta = np.array(values), 20, 0.2
    counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    risks = counts @ values / n
    spread = {"variance": (counts @ values**2 / n - risks**2).clip(0)}
    claim = Claim(n=n, bound=bounds.kl_variance, quantity=Quantity(range=(-math.inf, 1)))
    if is_sampled:  # from so many rows that only the correction for the n draws counts
        limits = claim.but(n=10**15).value(Evidence(risks, 0, spread, draws=n), 1e-3, delta)
    else:
        limits = claim.value(Evidence(risks, 0, spread), delta)
    limits = np.asarray(limits)
    assert not np.isnan(limits).any()
    for a, b in itertools.product([0.01, 0.1, 0.2, 0.5, 0.9], repeat=2):
        law = np.array([a, (1 - a) * b, (1 - a) * (1 - b)])
        assert stats.multinomial.pmf(counts, n, law) @ (limits < law @ values) <= delta


def test_float32_is_on_the_safe_side_of_a_negative_risk():
    rng = np.random.default_rng(0)
    risk, spread, kl, n = np.exp(rng.uniform([-8, -9, -3, 0], [5, 9, 8, 14], (500, 4))).T
    narrow = [np.float32(x) for x in (-risk, spread, kl, n, 0.05)]
    for bound in (bounds.kl_variance, partial(bounds.bet, lam=0.125)):
        assert (bound(*narrow) >= bound(*map(np.float64, narrow))).all()


# The authors' figures: n, the bytes of the model, α, the risk on 10⁴ rows, and their bound.
PUBLISHED = {
    "SubLoRA": (8_009_762, 16.9e3, 0.25, 10.59, 12.12),
    "LLaMA2-7B": (12 * 10**11, 1.89e9, 0.1, 2.87, 4.28),
    "LLaMA2-70B": (12 * 10**11, 16.7e9, 0.25, 2.71, 6.14),
}


def recomputed(name, deviation):
    """In bits a token: their formula, the kl bound, and `kl_variance` at this deviation."""
    n, size, alpha, risk, _ = PUBLISHED[name]
    tokens, m, delta = TOKENS if name == "SubLoRA" else 32000, 10**4, 0.05
    low, high = -math.log2(1 - alpha + alpha / tokens), math.log2(tokens / alpha)
    kl, s = (8 * size + 2 * math.log2(8 * size)) * BITS, m / (m + n)
    roots = (kl - math.log(s * delta)) / (2 * n), -math.log((1 - s) * delta) / (2 * m)
    given = {"loss_range": (low, high), "draws": m, "delta_mc": 0.0495}
    plain = certify(risk, kl, n, 0.0005, **given)
    given |= {"bound": "kl_variance", "statistics": {"variance": deviation**2}}
    tight = certify(risk, kl, n, 0.0005, **given)
    assert plain.verify() and tight.verify() and tight.delta == delta
    return risk + (high - low) * sum(map(math.sqrt, roots)), plain.bound, tight.bound


@pytest.mark.parametrize(
    ("name", "deviation", "expected"),
    [
        ("SubLoRA", 1, (12.12, 12.05, 10.8)),
        ("LLaMA2-7B", 3.5, (4.29, 3.98, 3.5)),
        ("LLaMA2-70B", 3.5, (6.16, 5.68, 4.9)),
    ],
)
def test_the_published_bounds_and_the_table_in_the_manual(name, deviation, expected):
    found = recomputed(name, deviation)
    assert found[0] == pytest.approx(PUBLISHED[name][-1], abs=0.03)
    assert found[:2] == pytest.approx(expected[:2], abs=0.01)
    assert found[2] == pytest.approx(expected[2], abs=0.2)
    page = (Path(__file__).parents[2] / "docs/pretrained.md").read_text("utf-8")
    (row,) = re.findall(rf"^\| {name}.*", page, re.M)
    shown = [float(cell.split()[0]) for cell in row.split("|")[-5:-1]]
    assert shown == [PUBLISHED[name][-1], *(round(x, 2) for x in found)]
