"""Reference values in arbitrary precision, from the definitions alone."""

import mpmath
from mpmath import mpf

mpmath.mp.dps = 60


def kl(q, p):
    q, p = mpf(q), mpf(p)
    if (p == 0 and q > 0) or (p == 1 and q < 1):
        return mpmath.inf
    first = q * mpmath.log(q / p) if q else 0
    return first + ((1 - q) * mpmath.log1p((p - q) / (1 - p)) if q < 1 else 0)


def kl_inverse(q, c, end=1):
    inside, outside = mpf(q), mpf(end)
    for _ in range(180):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if kl(q, middle) <= c else (inside, middle)
    return inside


def xi(n):
    terms = (mpmath.binomial(n, k) * mpf(k) ** k * mpf(n - k) ** (n - k) for k in range(n + 1))
    return mpmath.fsum(terms) / mpf(n) ** n
