"""Each procedure's certificate, worked out again in NumPy and SciPy from its predictor and rows.

An account runs a procedure, and yields its certificate with the figures that it should have: a
dictionary from `figures`, a list of those if it may pick from a charged list, or for a composite
certificate `Parts`. The bound follows from those figures by the second route.

A certificate must be right for any posterior. So a search that is slow to compile is replaced here
by a fixed answer, and the audit runs the real one.
"""

import dataclasses
import math
import re

import numpy as np
from scipy.special import ndtr

from audits._mistakes import DELTA, recomputed
from pbjax import Rows
from pbjax.certificates import Ledger

ACCOUNTS = {}
KEPT, TRAINED = 0.95 * DELTA, DELTA / 20  # for a learned prior, and for its posterior


class Parts(dict):
    """The figures of each part, by its name."""


def account(*procedures):
    """Enter an account for the procedures whose names in the audit match these patterns."""

    def enter(function):
        function.covers = lambda name: re.fullmatch("|".join(procedures), name.replace("`", ""))
        ACCOUNTS[function.__name__] = function
        return function

    return enter


def figures(theorem, n, risk, kl=0, *, delta=DELTA, factor=1, slack=None, **more):
    """`delta` is what the one candidate may spend, after every charge, and so is `delta_mc`.

    `more` may hold `draws`, `loss_range`, parameters, statistics or the bound. `slack` says by how
    much a figure that was sampled, or found by a search, may differ.
    """
    own = {"n": n, "empirical_risk": risk, "kl": kl, "delta": delta, "factor": factor}
    return {"theorem": theorem, **own, **more, "slack": slack or {}}


def discrepancies(c, expected):
    """The names of the figures that are not as expected. "bound" is one."""
    if isinstance(expected, Parts):
        assert set(c.parts) == set(expected)
        wrong = set().union(*(discrepancies(c.parts[k], each) for k, each in expected.items()))
        is_combined = _agree(c.bound, recomputed(c).bound) and c.delta == DELTA
        return wrong if is_combined else wrong | {"bound"}
    found = {**vars(c), **c.parameters, **c.statistics, "delta": c.ledger.delta()}
    if c.draws:
        found["delta_mc"] = c.ledger.delta("monte_carlo")

    def mismatches(one):
        slack = one["slack"]
        return {k for k in one.keys() - {"slack"} if not _agree(found.get(k), one[k], slack.get(k))}

    best = min(
        expected if isinstance(expected, list) else [expected], key=lambda x: len(mismatches(x))
    )
    wrong = mismatches(best)
    if c.theorem != best["theorem"]:
        return wrong | {"bound"}
    if "bound" in best:
        return wrong
    right = found | best | {k: found[k] for k in best["slack"].keys() - wrong}
    shares = {"bound": right["delta"]} | ({"monte_carlo": best["delta_mc"]} if c.draws else {})
    rebuilt = dataclasses.replace(
        c,
        **{k: right[k] for k in ("n", "empirical_risk", "kl", "factor", "draws", "loss_range")},
        parameters={k: right[k] for k in c.parameters},
        statistics={k: right[k] for k in c.statistics},
        ledger=Ledger(shares),
    )
    return wrong if _agree(c.bound, recomputed(rebuilt).bound) else wrong | {"bound"}


def _agree(found, expected, slack=None):
    if found is None or isinstance(expected, str):
        return found == expected
    return np.allclose(found, expected, rtol=1e-5, atol=slack or 1e-10)


def spy(patch, owner, name):
    """The list that gets whatever this function returns from now on."""
    honest, results = getattr(owner, name), []

    def recording(*arguments, **options):
        results.append(honest(*arguments, **options))
        return results[-1]

    patch.setattr(owner, name, recording)
    return results


def shuffling(patch):
    """A function that gives the order into which the last procedure shuffled its rows.

    No result says which rows its bound counted. The manual says how many, and they are the last.
    """
    orders = spy(patch, Rows, "order")
    return lambda: orders[-1]


def let_the_posterior_win(patch, honest=Ledger.keeping_prior):
    """A learned prior is nearly always kept, unless it has next to none of δ."""
    patch.setattr(Ledger, "keeping_prior", lambda own: (Ledger.of(1e-200), honest(own)[1]))


def blobs(n, apart=1.0, noise=0.5):
    """Rows of two columns, and labels 0 and 1 that the first column tells apart."""
    rng = np.random.default_rng(n)
    y = rng.integers(2, size=n)
    return noise * rng.normal(size=(n, 2)) + apart * np.outer(2 * y - 1, [1, 0]), y


def group_mean(values, groups):
    return np.mean([values[groups == group].mean() for group in np.unique(groups)])


def sampling_error(draws):
    """The slack of a risk in [0, 1] from so many draws: five standard errors."""
    return {"empirical_risk": 2.5 / math.sqrt(draws)}


def at_margin(certificate, listed):
    """θ, which must be on the charged list, and the factor that covers the mean."""
    if certificate.predictor == "gibbs":
        return 0, 1
    assert np.isclose(certificate.margin, listed).any()
    return certificate.margin, 1 / ndtr(certificate.margin)


def normal_mean(function):
    """E function(z) for a standard normal z, which runs along a last axis. Kinks are allowed."""
    z = np.linspace(-8, 8, 16_001)
    return np.trapezoid(function(z) * np.exp(-(z**2) / 2), z) / math.sqrt(2 * math.pi)
