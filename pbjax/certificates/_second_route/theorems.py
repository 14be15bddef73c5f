"""Every theorem of `pbjax.bounds`, under the same name, in plain floats and SciPy.

Each public function here is a theorem that a certificate may name. It takes the figures that every
certificate has as `g`, and its own statistics and options by name. A theorem with two sides takes
`end`, which is 1 for the upper side and 0 for the lower.
"""

from math import ceil, e, exp, expm1, inf, log, log1p, log2, sqrt

import numpy as np
from scipy import special

from pbjax.certificates._second_route.tools import (
    LONGEST_GRID,
    Given,
    bernstein_gap,
    binary_kl,
    bisect,
    geometric,
    kl_inverse,
    log_shtarkov,
    martingale_grid,
    require,
    require_form,
    xi,
)


def seeger(g: Given, *, moment: str = "xi", end: float = 1.0) -> float:
    return kl_inverse(g.risk, g.radius(moment), end)


def mcallester(g: Given, *, moment: str = "xi") -> float:
    return g.risk + sqrt(g.radius(moment) / 2)


def relaxed_kl(g: Given, *, moment: str = "xi") -> float:
    c = g.radius(moment)
    return g.risk + sqrt(2 * g.risk * c) + 2 * c if c < inf else inf


def quadratic(g: Given, *, moment: str = "xi") -> float:
    c = g.radius(moment)
    return (sqrt(g.risk + c / 2) + sqrt(c / 2)) ** 2


def pac_bayes_lambda(g: Given, *, lam: float | None = None, moment: str = "xi") -> float:
    c = g.radius(moment)
    lam = 2 / (1 + sqrt(1 + 2 * g.risk / c)) if lam is None else lam
    require(0 < lam < 2, "lam must lie between 0 and 2")
    return (g.risk + c / lam) / (1 - lam / 2)


def hoeffding(g: Given, *, lam: float | None = None, ratio: float = 1.5) -> float:
    return martingale_hoeffding(g, lam=None if lam is None else lam / g.n, ratio=ratio)


def catoni(g: Given, *, c: float | None = None) -> float:
    if c is None:
        return seeger(g)
    require(c > 0, "c must be positive")
    return expm1(-c * g.risk - g.cost / g.n) / expm1(-c)


def occam(g: Given) -> float:
    return kl_inverse(g.risk, g.cost / g.n)


def disintegrated(g: Given, *, log_ratio: float) -> float:
    return kl_inverse(g.risk, max(0, g._replace(kl=log_ratio).radius()))


def weighted_draws(g: Given, *, log_ratio: float, c: float | None = None) -> float:
    if c is None:
        return disintegrated(g, log_ratio=log_ratio)
    return catoni(g._replace(kl=0, surprise=max(0, log_ratio + g.surprise)), c=c)


def test_set(g: Given) -> float:
    n, errors = g.n, round(g.risk * g.n)
    require(abs(g.risk * n - errors) < 1e-3, "it needs a count of errors")
    if errors == n:
        return 1.0
    if g.cost < 700:
        # This incomplete beta function is P(Binomial(n, p) ≤ errors).
        return bisect(lambda p: special.betaincc(errors + 1, n - errors, p) >= exp(-g.cost), 0, 1.0)
    # This far into the tail, the terms fall by e^37 or more within one standard deviation.
    require(errors <= LONGEST_GRID**1.5, "the tail is too long to sum")
    k = np.arange(max(0, errors - 100 - 2 * ceil(sqrt(errors))), errors + 1)
    ways = -log(n + 1) - special.betaln(k + 1, n - k + 1)

    def holds(p: float) -> bool:
        return special.logsumexp(ways + k * log(p) + (n - k) * log1p(-p)) >= -g.cost

    return bisect(holds, g.risk, 1.0)


def pick_to_learn(g: Given) -> float:
    n, k = g.n, round(g.risk * g.n)
    require(g.kl == 0 and abs(g.risk * n - k) < 1e-3, "it needs a count of rows, and kl = 0")

    def holds(e: float) -> bool:
        """Whether δ·P(Binomial(n, e) > k) ≤ e·n·P(Binomial(n, e) = k)."""
        exactly = special.betaincc(k + 1, n - k, e) - (k and special.betaincc(k, n - k + 1, e))
        return exp(-g.surprise) * special.betainc(k + 1, n - k, e) <= e * n * exactly

    return bisect(holds, g.risk, 1.0)


def chromatic(g: Given, *, chi: float = 1.0) -> float:
    require(1 <= chi <= g.n, "chi must lie between 1 and n")
    return seeger(g._replace(n=g.n / chi))


def u_statistic(g: Given, *, order: float = 2) -> float:
    require(order >= 1 and order % 1 == 0, "order must be a whole number, at least 1")
    return seeger(g._replace(n=g.n // int(order))) if g.n >= order else 1.0


def beta_mixing(g: Given, *, beta: float) -> float:
    left = exp(-g.surprise) - 2 * (g.n - 1) * beta
    return seeger(g._replace(surprise=-log(left))) if left > 1e-4 * exp(-g.surprise) else 1.0


def meta_learning(g: Given, *, task_kl: float, rows: float) -> float:
    require(rows >= 1, "rows must be at least 1")
    seen = seeger(g.halved._replace(kl=g.kl + g.n * task_kl, n=g.n * rows))
    return seeger(g.halved._replace(risk=seen))


def transductive(g: Given, *, unlabelled: float) -> float:
    risk, n, u = g.risk, g.n, unlabelled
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
        return p < 1 and n * binary_kl(risk, p) + u * binary_kl(rest, p) <= g.cost + log_t

    return bisect(holds, risk, 1.0)


def aligned(g: Given) -> float:
    return seeger(g._replace(kl=0))


def lever(g: Given, *, gamma: float) -> float:
    return kl_inverse(g.risk, (sqrt(g._replace(kl=0).radius()) + gamma / (g.n * sqrt(2))) ** 2)


def sample_compression(g: Given, *, size: float = 1) -> float:
    require(size % 1 == 0, "size must be a whole number")
    if size >= g.n:
        return 1.0
    return seeger(g._replace(risk=min(1, g.risk * g.n / (g.n - size)), n=g.n - size))


def bernstein(g: Given, *, variance: float, ratio: float = 1.15, form: str = "exact") -> float:
    lam = np.minimum(1, geometric(sqrt(4 * g.surprise / ((e - 2) * g.n)), 1, ratio, 1))
    return g.risk + bernstein_gap(lam, variance, (g.cost + log(len(lam))) / g.n, ratio, form)


def variance(g: Given, *, ratio: float = 1.15, form: str = "exact") -> float:
    sample = g.risk  # this theorem takes the sample variance in the place of a risk
    if g.n < 2:
        return 0.25
    require_form(form)
    t = geometric(1 / (1 + sqrt(1 + (g.n - 1) / g.surprise)), 0.5, ratio, 0)
    b = (g.cost + log(len(t))) / (g.n - 1)
    if form == "closed":
        return min(0.25, sample + (1 + ratio) * sqrt(sample * b / 2) + 2 * ratio * b)
    return min(0.25, float(np.min(sample / (1 - t) + b / (2 * t * (1 - t)))))


_true_variance = variance  # `empirical_bernstein` has an argument of that name


def empirical_bernstein(
    g: Given, *, variance: float, ratio: float = 1.15, form: str = "exact"
) -> float:
    true = _true_variance(g.halved._replace(risk=variance), ratio=ratio, form=form)
    return bernstein(g.halved, variance=true, ratio=ratio, form=form)


def unexpected_bernstein(g: Given, *, second_moment: float) -> float:
    gamma = 0.5 ** np.arange(1, 1 + max(1, ceil(log2(sqrt(g.n / g.surprise) / 2))))
    b, psi = (g.cost + log(len(gamma))) / g.n, -gamma - np.log1p(-gamma)
    return g.risk + float(np.min((psi * second_moment + b) / gamma))


def fixed_stake(g: Given, *, curvature: float, lam: float = 0.5) -> float:
    require(0 < lam < 1, "lam must lie between 0 and 1")
    growth = log1p(-lam) * curvature - lam * (g.risk - curvature)
    return -expm1(growth - g.cost / g.n) / lam


def bet(g: Given, *, curvature: float, lam: float = 0.5) -> float:
    return fixed_stake(g._replace(kl=0, surprise=g.n * g.regret()), curvature=curvature, lam=lam)


def kl_variance(g: Given, *, variance: float) -> float:
    if g.risk >= 1:
        return 1.0
    low, w = g.risk - variance / (1 - g.risk), variance / (variance + (1 - g.risk) ** 2)
    return g.risk + (1 - low) * (kl_inverse(w, g.regret()) - w)


def split_kl(g: Given, *, excess: float, pivot: float = 0.5) -> float:
    require(0 < pivot < 1, "pivot must lie between 0 and 1")
    c = g.halved.radius()
    parts = (pivot, g.risk - excess), (1 - pivot, excess)
    return sum(width * kl_inverse(min(1, max(0, mean / width)), c) for width, mean in parts)


def anytime(g: Given) -> float:
    return kl_inverse(g.risk, g.regret())


def coin_betting(g: Given, *, centre: float, stake: float) -> float:
    require(centre >= g.risk and centre + stake >= 1, "these are not the statistics of a bet")
    return centre - stake * expm1(-g.regret())


def _moved(risk: float, gap: float, end: float) -> float:
    return risk + gap if end else max(0.0, risk - gap)


def martingale_bernstein(
    g: Given,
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
    b, g = increment, g.halved if two_sided else g
    most = b * b if max_variance is None else max_variance
    require(b > 0 and most > 0, "increment and max_variance must be positive")
    require(form == "exact" or not (anytime or lam), f"the form {form!r} needs the grid at one n")
    require(form != "closed" or variance <= most, "variance exceeds max_variance")
    if lam is None:
        first = b * sqrt(g.surprise / ((e - 2) * g.n * most))
        points, price = martingale_grid(first, 1, ratio, anytime, b)
        points = np.minimum(1, points)
    else:
        require(lam > 0, "lam must be positive")
        points, price = np.array([lam * b]), 0
    gap = bernstein_gap(points, variance / b**2, (g.cost + price) / g.n, ratio, form)
    return _moved(g.risk, b * gap, end)


def martingale_fixed_stake(
    g: Given, *, second_moment: float, lam: float, largest: float = 1.0
) -> float:
    require(0 < (x := lam * largest) < 1, "lam × largest must lie between 0 and 1")
    require(second_moment >= g.risk**2 - 1e-6, "no mean square is below the square of the mean")
    psi = -x - log1p(-x) if x > 0.01 else sum(x**k / k for k in range(2, 10))
    return g.risk + psi * second_moment / (x * largest) + g.cost / (lam * g.n)


def martingale_hoeffding(
    g: Given,
    *,
    width: float = 1.0,
    lam: float | None = None,
    ratio: float = 1.5,
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    require(width > 0 and (lam is None or lam > 0), "width and lam must be positive")
    g = g.halved if two_sided else g
    if lam is None:
        points, price = martingale_grid(sqrt(8 * g.surprise / g.n), 4, ratio, anytime, width)
    else:
        points, price = np.array([lam * width]), 0
    gaps = points / 8 + (g.cost + price) / (g.n * points)
    return _moved(g.risk, width * float(np.min(gaps)), end)


def martingale_kl(
    g: Given, *, drift: float = 0, two_sided: float = 0, anytime: float = 0, end: float = 1.0
) -> float:
    if not drift:
        return kl_inverse(g.risk, g.regret() if anytime else g.radius(), end)
    g = g.halved if two_sided else g
    points, price = martingale_grid(sqrt(8 * g.surprise / g.n), 8, 1.5, anytime)
    tilts = -points if end else points
    ends = np.expm1(tilts * g.risk - (g.cost + price) / g.n) / np.expm1(tilts)
    return float(np.min(ends) if end else max(0.0, np.max(ends)))


def first_order(g: Given) -> float:
    return 2 * seeger(g)


def tandem(g: Given, *, grid: float = 0) -> float:
    return 4 * martingale_kl(g._replace(kl=2 * g.kl), drift=grid)


def _of_pairs(g: Given, rate: float, pairs: float | None) -> Given:
    """The figures for a rate over pairs of voters, which costs twice the KL."""
    return g._replace(risk=rate, kl=2 * g.kl, n=g.n if pairs is None else pairs)


def chebyshev_cantelli(g: Given, *, tandem: float, pairs: float | None = None) -> float:
    low, high = (seeger(g.halved, end=end) for end in (0, 1))
    second = seeger(_of_pairs(g.halved, tandem, pairs))
    mus = [(first / 2 - second) / (0.5 - first) for first in (low, high) if first < 0.5]
    return min(
        (second - 2 * mu * (low if mu >= 0 else high) + mu**2) / (0.5 - mu) ** 2
        for mu in [0, *mus]
        if mu <= 0 or (second > low**2 and mu < 0.5)
    )


def c_bound(g: Given, *, disagreement: float, pairs: float | None = None) -> float:
    first = 1 - 2 * seeger(g.halved)
    second = 1 - 2 * seeger(_of_pairs(g.halved, disagreement, pairs), end=0)
    return 1 - first**2 / second if first > 0 and second >= first**2 else 1.0


def aligned_c_bound(g: Given, *, disagreement: float) -> float:
    return c_bound(g._replace(kl=0), disagreement=disagreement)


def dirichlet_margin(
    g: Given, *, concentration: float, margin: float = 0.0, classes: float = 2
) -> float:
    require(margin < 0.5 and classes >= 2, "margin must be below ½, and classes at least 2")
    require(concentration > 0, "concentration must be positive")
    each = min(concentration / classes, 5e5)
    chance = float(special.betainc(each, each, 0.5 + margin)) if each >= 1e-9 else 0.5
    return seeger(g) / chance


def exponential_loss(g: Given, *, gamma: float = 1.0) -> float:
    require(gamma > 0, "gamma must be positive")
    total = expm1(1 / gamma)
    return _of_series(g, total, degree=exp(1 / gamma) / (gamma * total), size=0)


def quadratic_loss(g: Given, *, gamma: float = 1.0, size: float = 0) -> float:
    require(gamma > 0, "gamma must be positive")
    one, two = 2 / gamma, 1 / gamma**2
    return _of_series(g, one + two, degree=(one + 2 * two) / (one + two), size=2 * size)


def _of_series(g: Given, total: float, degree: float, size: float) -> float:
    product = g._replace(risk=max(0, 0.5 + (g.risk - 1) / (2 * total)), kl=degree * g.kl)
    return 1 + total * (2 * sample_compression(product, size=size) - 1)


def finite_alphabet(g: Given, *, centre: float, stake: float, symbols: float) -> float:
    require(1 <= symbols <= LONGEST_GRID and symbols % 1 == 0, "symbols must be a count")
    require(centre >= g.risk - 1e-12 and centre + stake >= 1, "these come from no frequencies")
    return centre - stake * expm1(-(g.cost + log_shtarkov(int(symbols), g.n)) / g.n)


def discrepancy(g: Given) -> float:
    return mcallester(g)


def mmd(g: Given) -> float:
    return g.risk + (1 + sqrt(g.cost)) / sqrt(2 * g.n)


def sub_gamma(g: Given, *, variance: float, scale: float = 0.0) -> float:
    require(variance > 0, "variance must be positive")
    if g.n < 2 or g.kl == inf:
        return inf
    b = (g.cost + log(g.n)) / (g.n - 1)
    return g.risk + sqrt(2 * variance * b) + scale * b


def log_smoothing(g: Given, *, lam: float, end: float = 1.0) -> float:
    require(lam > 0 and end == 0, "it is a lower bound, for a positive lam")
    return max(0.0, expm1(lam * g.risk - g.cost / g.n) / lam)


def quantile(g: Given, *, threshold: float, tail: float) -> float:
    require(0 <= g.risk <= 1 and 0 < tail < 1, "it needs a frequency, and a tail between 0 and 1")
    return threshold if seeger(g) <= tail else inf


def cvar(g: Given, *, threshold: float, tail: float) -> float:
    require(0 <= threshold < 1 and 0 < tail <= 1, "threshold or tail is out of range")
    room = 1 - threshold
    return threshold + room * seeger(g._replace(risk=min(1, g.risk / room))) / tail


def confusion_ratio(g: Given, *, hits: float, weight: float = 1.0) -> float:
    require(weight > 0 and g.risk + hits <= 1 + 1e-6, "these come from no confusion matrix")
    if (counted := g.risk + hits) <= 1e-18:
        return 1.0
    three = xi(g.n) + g.n  # Shtarkov sums obey S(k + 2) = S(k + 1) + n·S(k)/k
    four = three + g.n * xi(g.n) / 2
    ratio = kl_inverse(g.risk / counted, (g.cost + log(four)) / (g.n * counted))
    return weight * ratio / (weight * ratio + (1 - ratio))
