"""Every theorem of `pbjax.bounds`, under the same name, in plain floats and SciPy.

Each public function here is a theorem that a certificate may name. It takes the risk in [0, 1], the
KL, n and `surprise`, which is ln(1/δ) plus the charges for the certificate's choices. A theorem
with two sides takes `end`, which is 1 for the upper side and 0 for the lower.
"""

from math import ceil, e, exp, expm1, inf, log, log1p, log2, sqrt

import numpy as np
from scipy import special

from pbjax.certificates._second_route.tools import (
    LONGEST_GRID,
    bernstein_gap,
    binary_kl,
    bisect,
    geometric,
    kl_inverse,
    log_shtarkov,
    martingale_grid,
    radius,
    regret,
    require,
    require_form,
    xi,
)


def seeger(
    risk: float, kl: float, n: float, surprise: float, *, moment: str = "xi", end: float = 1.0
) -> float:
    return kl_inverse(risk, radius(kl, n, surprise, moment), end)


def mcallester(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    return risk + sqrt(radius(kl, n, surprise, moment) / 2)


def relaxed_kl(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    c = radius(kl, n, surprise, moment)
    return risk + sqrt(2 * risk * c) + 2 * c if c < inf else inf


def quadratic(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    c = radius(kl, n, surprise, moment)
    return (sqrt(risk + c / 2) + sqrt(c / 2)) ** 2


def pac_bayes_lambda(
    risk: float, kl: float, n: int, surprise: float, *, lam: float | None = None, moment: str = "xi"
) -> float:
    c = radius(kl, n, surprise, moment)
    lam = 2 / (1 + sqrt(1 + 2 * risk / c)) if lam is None else lam
    require(0 < lam < 2, "lam must lie between 0 and 2")
    return (risk + c / lam) / (1 - lam / 2)


def hoeffding(
    risk: float, kl: float, n: int, surprise: float, *, lam: float | None = None, ratio: float = 1.5
) -> float:
    if lam is not None:
        require(lam > 0, "lam must be positive")
        return risk + (kl + surprise) / lam + lam / (8 * n)
    require(ratio > 1, "ratio must exceed 1")
    size = 1 + max(0, ceil(log(2 * n / surprise) / (2 * log(ratio))))
    require(size <= LONGEST_GRID, "the grid is too long to search")
    grid = float(ratio) ** np.arange(size) * sqrt(8 * n * surprise)
    return risk + float(np.min((kl + log(size) + surprise) / grid + grid / (8 * n)))


def catoni(risk: float, kl: float, n: int, surprise: float, *, c: float | None = None) -> float:
    if c is None:
        return seeger(risk, kl, n, surprise)
    require(c > 0, "c must be positive")
    return expm1(-c * risk - (kl + surprise) / n) / expm1(-c)


def occam(risk: float, kl: float, n: int, surprise: float) -> float:
    return kl_inverse(risk, (kl + surprise) / n)


def disintegrated(risk: float, kl: float, n: int, surprise: float, *, log_ratio: float) -> float:
    return kl_inverse(risk, max(0, radius(log_ratio, n, surprise, "xi")))


def weighted_draws(
    risk: float, kl: float, n: int, surprise: float, *, log_ratio: float, c: float | None = None
) -> float:
    if c is None:
        return disintegrated(risk, kl, n, surprise, log_ratio=log_ratio)
    return catoni(risk, 0, n, max(0, log_ratio + surprise), c=c)


def test_set(risk: float, kl: float, n: int, surprise: float) -> float:
    errors = round(risk * n)
    require(abs(risk * n - errors) < 1e-3, "it needs a count of errors")
    if errors == n:
        return 1.0
    if kl + surprise < 700:
        # This incomplete beta function is P(Binomial(n, p) ≤ errors).
        tail = exp(-kl - surprise)
        return bisect(lambda p: special.betaincc(errors + 1, n - errors, p) >= tail, 0, 1.0)
    # This far into the tail, the terms fall by e^37 or more within one standard deviation.
    require(errors <= LONGEST_GRID**1.5, "the tail is too long to sum")
    k = np.arange(max(0, errors - 100 - 2 * ceil(sqrt(errors))), errors + 1)
    ways = -log(n + 1) - special.betaln(k + 1, n - k + 1)

    def holds(p: float) -> bool:
        return special.logsumexp(ways + k * log(p) + (n - k) * log1p(-p)) >= -kl - surprise

    return bisect(holds, risk, 1.0)


def pick_to_learn(risk: float, kl: float, n: int, surprise: float) -> float:
    k = round(risk * n)
    require(kl == 0 and abs(risk * n - k) < 1e-3, "it needs a count of rows, and kl = 0")

    def holds(e: float) -> bool:
        """Whether δ·P(Binomial(n, e) > k) ≤ e·n·P(Binomial(n, e) = k)."""
        exactly = special.betaincc(k + 1, n - k, e) - (k and special.betaincc(k, n - k + 1, e))
        return exp(-surprise) * special.betainc(k + 1, n - k, e) <= e * n * exactly

    return bisect(holds, risk, 1.0)


def chromatic(risk: float, kl: float, n: int, surprise: float, *, chi: float = 1.0) -> float:
    require(1 <= chi <= n, "chi must lie between 1 and n")
    return seeger(risk, kl, n / chi, surprise)


def u_statistic(risk: float, kl: float, n: int, surprise: float, *, order: float = 2) -> float:
    require(order >= 1 and order % 1 == 0, "order must be a whole number, at least 1")
    return seeger(risk, kl, n // int(order), surprise) if n >= order else 1.0


def beta_mixing(risk: float, kl: float, n: int, surprise: float, *, beta: float) -> float:
    left = exp(-surprise) - 2 * (n - 1) * beta
    return seeger(risk, kl, n, -log(left)) if left > 1e-4 * exp(-surprise) else 1.0


def meta_learning(
    risk: float, kl: float, n: int, surprise: float, *, task_kl: float, rows: float
) -> float:
    require(rows >= 1, "rows must be at least 1")
    seen = seeger(risk, kl + n * task_kl, n * rows, surprise + log(2))
    return seeger(seen, kl, n, surprise + log(2))


def transductive(risk: float, kl: float, n: int, surprise: float, *, unlabelled: float) -> float:
    u = unlabelled
    require(u >= 1 and u % 1 == 0, "unlabelled must be a whole number, at least 1")
    if n + u > 2**22:
        log_t: float = ceil(log(8 * min(n, u) * (n + u)) / 2 + 0.01)
    else:
        from scipy import signal, stats

        heads = [np.arange(tosses + 1) for tosses in (n, u, n + u)]
        a, b, pool = (stats.binom.pmf(k, k[-1], k / k[-1]) for k in heads)
        log_t = ceil((log(np.max(signal.convolve(a, b) / pool)) + 1e-6) * 2**16) / 2**16

    def holds(rest: float) -> bool:
        p = risk + u / (n + u) * (rest - risk)
        return p < 1 and n * binary_kl(risk, p) + u * binary_kl(rest, p) <= kl + log_t + surprise

    return bisect(holds, risk, 1.0)


def aligned(risk: float, kl: float, n: int, surprise: float) -> float:
    return seeger(risk, 0, n, surprise)


def lever(risk: float, kl: float, n: int, surprise: float, *, gamma: float) -> float:
    require(gamma >= 0, "gamma must be at least 0")
    return kl_inverse(risk, (sqrt(radius(0, n, surprise, "xi")) + gamma / (n * sqrt(2))) ** 2)


def sample_compression(
    risk: float, kl: float, n: int, surprise: float, *, size: float = 1
) -> float:
    require(size >= 0 and size % 1 == 0, "size must be a whole number")
    if size >= n:
        return 1.0
    return seeger(min(1, risk * n / (n - size)), kl, n - size, surprise)


def bernstein(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    variance: float,
    ratio: float = 1.15,
    form: str = "exact",
) -> float:
    lam = np.minimum(1, geometric(sqrt(4 * surprise / ((e - 2) * n)), 1, ratio, 1))
    return risk + bernstein_gap(lam, variance, (kl + log(len(lam)) + surprise) / n, ratio, form)


def variance(
    sample: float, kl: float, n: int, surprise: float, *, ratio: float = 1.15, form: str = "exact"
) -> float:
    if n < 2:
        return 0.25
    require_form(form)
    t = geometric(1 / (1 + sqrt(1 + (n - 1) / surprise)), 0.5, ratio, 0)
    b = (kl + log(len(t)) + surprise) / (n - 1)
    if form == "closed":
        return min(0.25, sample + (1 + ratio) * sqrt(sample * b / 2) + 2 * ratio * b)
    return min(0.25, float(np.min(sample / (1 - t) + b / (2 * t * (1 - t)))))


_true_variance = variance  # `empirical_bernstein` has an argument of that name


def empirical_bernstein(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    variance: float,
    ratio: float = 1.15,
    form: str = "exact",
) -> float:
    true = _true_variance(variance, kl, n, surprise + log(2), ratio=ratio, form=form)
    return bernstein(risk, kl, n, surprise + log(2), variance=true, ratio=ratio, form=form)


def unexpected_bernstein(
    risk: float, kl: float, n: int, surprise: float, *, second_moment: float
) -> float:
    gamma = 0.5 ** np.arange(1, 1 + max(1, ceil(log2(sqrt(n / surprise) / 2))))
    b, psi = (kl + log(len(gamma)) + surprise) / n, -gamma - np.log1p(-gamma)
    return risk + float(np.min((psi * second_moment + b) / gamma))


def fixed_stake(
    risk: float, kl: float, n: int, surprise: float, *, curvature: float, lam: float = 0.5
) -> float:
    require(0 < lam < 1, "lam must lie between 0 and 1")
    growth = log1p(-lam) * curvature - lam * (risk - curvature)
    return -expm1(growth - (kl + surprise) / n) / lam


def bet(
    risk: float, kl: float, n: int, surprise: float, *, curvature: float, lam: float = 0.5
) -> float:
    return fixed_stake(risk, 0, n, n * regret(kl, n, surprise), curvature=curvature, lam=lam)


def kl_variance(risk: float, kl: float, n: int, surprise: float, *, variance: float) -> float:
    if risk >= 1:
        return 1.0
    low, w = risk - variance / (1 - risk), variance / (variance + (1 - risk) ** 2)
    return risk + (1 - low) * (anytime(w, kl, n, surprise) - w)


def split_kl(
    risk: float, kl: float, n: int, surprise: float, *, excess: float, pivot: float = 0.5
) -> float:
    require(0 < pivot < 1, "pivot must lie between 0 and 1")
    c = radius(kl, n, surprise + log(2), "xi")
    parts = (pivot, risk - excess), (1 - pivot, excess)
    return sum(width * kl_inverse(min(1, max(0, mean / width)), c) for width, mean in parts)


def anytime(risk: float, kl: float, n: int, surprise: float) -> float:
    return kl_inverse(risk, regret(kl, n, surprise))


def coin_betting(
    risk: float, kl: float, n: int, surprise: float, *, centre: float, stake: float
) -> float:
    require(centre >= risk and centre + stake >= 1, "these are not the statistics of a bet")
    return centre - stake * expm1(-regret(kl, n, surprise))


def _moved(risk: float, gap: float, end: float) -> float:
    return risk + gap if end else max(0.0, risk - gap)


def martingale_bernstein(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    variance: float,
    increment: float = 1.0,
    max_variance: float | None = None,
    lam: float | None = None,
    ratio: float = 1.15,
    form: str = "exact",
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    b, surprise = increment, surprise + log(2) * bool(two_sided)
    most = b * b if max_variance is None else max_variance
    require(b > 0 and most > 0 and variance >= 0, "increment and the variances must be positive")
    require(form == "exact" or not (anytime or lam), f"the form {form!r} needs the grid at one n")
    require(form != "closed" or variance <= most, "variance exceeds max_variance")
    if lam is None:
        first = b * sqrt(surprise / ((e - 2) * n * most))
        points, price = martingale_grid(first, 1, ratio, anytime, b)
        points = np.minimum(1, points)
    else:
        require(lam > 0, "lam must be positive")
        points, price = np.array([lam * b]), 0
    gap = bernstein_gap(points, variance / b**2, (kl + price + surprise) / n, ratio, form)
    return _moved(risk, b * gap, end)


def martingale_fixed_stake(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    second_moment: float,
    lam: float,
    largest: float = 1.0,
) -> float:
    require(0 < (x := lam * largest) < 1, "lam × largest must lie between 0 and 1")
    require(second_moment >= risk**2 - 1e-6, "no mean square is below the square of the mean")
    psi = -x - log1p(-x) if x > 0.01 else sum(x**k / k for k in range(2, 10))
    return risk + psi * second_moment / (x * largest) + (kl + surprise) / (lam * n)


def martingale_hoeffding(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    width: float = 1.0,
    lam: float | None = None,
    ratio: float = 1.5,
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    require(width > 0 and (lam is None or lam > 0), "width and lam must be positive")
    surprise += log(2) * bool(two_sided)
    if lam is None:
        points, price = martingale_grid(sqrt(8 * surprise / n), 4, ratio, anytime, width)
    else:
        points, price = np.array([lam * width]), 0
    gaps = points / 8 + (kl + price + surprise) / (n * points)
    return _moved(risk, width * float(np.min(gaps)), end)


def martingale_kl(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    drift: float = 0,
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    if not drift:
        c = regret(kl, n, surprise) if anytime else radius(kl, n, surprise, "xi")
        return kl_inverse(risk, c, end)
    surprise += log(2) * bool(two_sided)
    points, price = martingale_grid(sqrt(8 * surprise / n), 8, 1.5, anytime)
    tilts = -points if end else points
    ends = np.expm1(tilts * risk - (kl + price + surprise) / n) / np.expm1(tilts)
    return float(np.min(ends) if end else max(0.0, np.max(ends)))


def first_order(risk: float, kl: float, n: int, surprise: float) -> float:
    return 2 * seeger(risk, kl, n, surprise)


def tandem(risk: float, kl: float, n: int, surprise: float, *, grid: float = 0) -> float:
    return 4 * martingale_kl(risk, 2 * kl, n, surprise, drift=grid)


def chebyshev_cantelli(
    risk: float, kl: float, n: int, surprise: float, *, tandem: float, pairs: float | None = None
) -> float:
    low, high = (seeger(risk, kl, n, surprise + log(2), end=end) for end in (0, 1))
    second = seeger(tandem, 2 * kl, n if pairs is None else pairs, surprise + log(2))
    mus = [(first / 2 - second) / (0.5 - first) for first in (low, high) if first < 0.5]
    return min(
        (second - 2 * mu * (low if mu >= 0 else high) + mu**2) / (0.5 - mu) ** 2
        for mu in [0, *mus]
        if mu <= 0 or (second > low**2 and mu < 0.5)
    )


def c_bound(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    disagreement: float,
    pairs: float | None = None,
) -> float:
    first = 1 - 2 * seeger(risk, kl, n, surprise + log(2))
    pairs = n if pairs is None else pairs
    second = 1 - 2 * seeger(disagreement, 2 * kl, pairs, surprise + log(2), end=0)
    return 1 - first**2 / second if first > 0 and second >= first**2 else 1.0


def aligned_c_bound(
    risk: float, kl: float, n: int, surprise: float, *, disagreement: float
) -> float:
    return c_bound(risk, 0, n, surprise, disagreement=disagreement)


def dirichlet_margin(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    concentration: float,
    margin: float = 0.0,
    classes: float = 2,
) -> float:
    require(margin < 0.5 and classes >= 2, "margin must be below ½, and classes at least 2")
    require(concentration > 0, "concentration must be positive")
    each = min(concentration / classes, 5e5)
    chance = float(special.betainc(each, each, 0.5 + margin)) if each >= 1e-9 else 0.5
    return seeger(risk, kl, n, surprise) / chance


def exponential_loss(
    risk: float, kl: float, n: int, surprise: float, *, gamma: float = 1.0
) -> float:
    require(gamma > 0, "gamma must be positive")
    total = expm1(1 / gamma)
    return _of_series(risk, exp(1 / gamma) / (gamma * total) * kl, n, surprise, total, 0)


def quadratic_loss(
    risk: float, kl: float, n: int, surprise: float, *, gamma: float = 1.0, size: float = 0
) -> float:
    require(gamma > 0, "gamma must be positive")
    one, two = 2 / gamma, 1 / gamma**2
    return _of_series(risk, (one + 2 * two) / (one + two) * kl, n, surprise, one + two, 2 * size)


def _of_series(risk: float, kl: float, n: int, surprise: float, total: float, size: float) -> float:
    gibbs = 0.5 + (risk - 1) / (2 * total)
    return 1 + total * (2 * sample_compression(max(0, gibbs), kl, n, surprise, size=size) - 1)


def finite_alphabet(
    risk: float, kl: float, n: int, surprise: float, *, centre: float, stake: float, symbols: float
) -> float:
    require(1 <= symbols <= LONGEST_GRID and symbols % 1 == 0, "symbols must be a count")
    require(centre >= risk - 1e-12 and centre + stake >= 1, "these come from no frequencies")
    return centre - stake * expm1(-(kl + log_shtarkov(int(symbols), n) + surprise) / n)


def discrepancy(risk: float, kl: float, n: int, surprise: float) -> float:
    return mcallester(risk, kl, n, surprise)


def mmd(risk: float, kl: float, n: int, surprise: float) -> float:
    return risk + (1 + sqrt(kl + surprise)) / sqrt(2 * n)


def sub_gamma(
    risk: float, kl: float, n: int, surprise: float, *, variance: float, scale: float = 0.0
) -> float:
    require(variance > 0, "variance must be positive")
    if n < 2 or kl == inf:
        return inf
    b = (kl + log(n) + surprise) / (n - 1)
    return risk + sqrt(2 * variance * b) + scale * b


def log_smoothing(
    risk: float, kl: float, n: int, surprise: float, *, lam: float, end: float = 1.0
) -> float:
    require(lam > 0 and end == 0, "it is a lower bound, for a positive lam")
    return max(0.0, expm1(lam * risk - (kl + surprise) / n) / lam)


def quantile(
    risk: float, kl: float, n: int, surprise: float, *, threshold: float, tail: float
) -> float:
    require(0 <= risk <= 1 and 0 < tail < 1, "it needs a frequency, and a tail between 0 and 1")
    return threshold if seeger(risk, kl, n, surprise) <= tail else inf


def cvar(
    risk: float, kl: float, n: int, surprise: float, *, threshold: float, tail: float
) -> float:
    require(0 <= threshold < 1 and 0 < tail <= 1, "threshold or tail is out of range")
    room = 1 - threshold
    return threshold + room * seeger(min(1, risk / room), kl, n, surprise) / tail


def confusion_ratio(
    risk: float, kl: float, n: int, surprise: float, *, hits: float, weight: float = 1.0
) -> float:
    require(weight > 0 and risk + hits <= 1 + 1e-6, "these come from no confusion matrix")
    if (counted := risk + hits) <= 1e-18:
        return 1.0
    three = xi(n) + n  # Shtarkov sums obey S(k + 2) = S(k + 1) + n·S(k)/k
    four = three + n * xi(n) / 2
    ratio = kl_inverse(risk / counted, (kl + log(four) + surprise) / (n * counted))
    return weight * ratio / (weight * ratio + (1 - ratio))
