"""Bounds on the error of a weighted majority vote, in which a tie counts as an error.

The vote errs only if W, the weight of the voters that err, is at least ½. Most bounds limit that
probability by the moments of W. A moment that involves two voters costs twice the KL.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import AT_LEAST_ONE, NON_NEGATIVE, POSITIVE, RISK, Domain
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import MOST_CONCENTRATION, at_most, beta_cdf, one_minus_exp
from pbjax.bounds._dependent import SIZE, compressed_root
from pbjax.bounds._martingales import best_catoni
from pbjax.bounds._pac_bayes_kl import radius, seeger
from pbjax.bounds._statistics import Statistics, statistics
from pbjax.divergences._binary import lower_root, upper_root

MARGIN = Domain("in [0, 0.49]", lambda x: (x >= 0) & (x <= 0.49))
_CLASSES = Domain("finite and at least 2", lambda x: (x >= 2) & (x < jnp.inf))
GAMMA = Domain("finite and at least 0.02", lambda x: (x >= 0.02) & (x < jnp.inf))


def first_order(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The first-order bound on a majority vote's error: twice `seeger`.

    Minimising it puts the weight on the few best voters.

    Args:
        risk: The empirical Gibbs risk: the weighted mean of the voters' error rates.
        kl: KL(posterior‖prior).
        n: The fewest examples on which any voter is measured.
        delta: The probability of failure.
    """
    return 2 * seeger(risk, kl, n, delta)


def tandem(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, grid: bool = False
) -> Array:
    """The tandem bound on a majority vote's error: four times `seeger` on the tandem loss.

    Minimising it rewards voters whose errors differ.

    Args:
        risk: The empirical tandem loss: how often two independent draws of a voter both err.
            It is enough to count a half where they name different wrong classes.
        kl: KL(posterior‖prior), not doubled.
        n: The fewest examples on which any pair of voters is measured.
        delta: The probability of failure.
        grid: Whether to pay for a grid of Catoni's bounds in place of ξ(n), decided beforehand.
            That is tighter unless the KL is large, but has kinks, so train without it.
    """
    s = statistics(risk, kl, n, delta)
    if grid:
        best = best_catoni(dataclasses.replace(s, kl=2 * s.kl), "upper", anytime=False)
        return s.finish(4 * best, trivial=4)
    return s.finish(4 * upper_root(s.risk, _pair_radius(s, s.n)), trivial=4)


def chebyshev_cantelli(
    risk: ArrayLike,
    tandem: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    pairs: ArrayLike | None = None,
) -> Array:
    """The Chebyshev-Cantelli bound on a majority vote's error.

    It is the least (T − 2μG + μ²)/(½ − μ)² over μ < ½. G is the true Gibbs risk and T the true
    tandem loss, each bounded with δ/2.

    Args:
        risk: The empirical Gibbs risk, for G.
        tandem: The empirical tandem loss, for T.
        kl: KL(posterior‖prior).
        n: The fewest examples on which any voter is measured.
        delta: The probability of failure.
        pairs: The fewest examples on which any pair of voters is measured, if not `n`.
    """
    sizes = (n if pairs is None else pairs), AT_LEAST_ONE
    return _cantelli(statistics(risk, kl, n, delta, tandem=(tandem, RISK), pairs=sizes).shared(2))


def c_bound(
    risk: ArrayLike,
    disagreement: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    pairs: ArrayLike | None = None,
) -> Array:
    """The C-bound on the error of a majority vote between two classes, 1 − (1 − 2G)²/(1 − 2d).

    G is the true Gibbs risk and d the true disagreement, each bounded with δ/2.

    Args:
        risk: The empirical Gibbs risk, for G. For voters in [−1, 1] it is (1 − mean margin)/2.
        disagreement: How often two independent draws of a voter disagree, for d. For voters in
            [−1, 1] it is (1 − mean squared margin)/2.
        kl: KL(posterior‖prior).
        n: The fewest examples on which any voter is measured.
        delta: The probability of failure.
        pairs: The fewest examples on which any pair of voters is measured, if not `n`.
    """
    sizes = (n if pairs is None else pairs), AT_LEAST_ONE
    s = statistics(risk, kl, n, delta, disagreement=(disagreement, RISK), pairs=sizes)
    return _c_bound(s.shared(2))


def aligned(risk: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The PAC-Bayes-kl bound with no KL term, for the Gibbs risk of an aligned posterior.

    Every voter h must have a negation with loss 1 − loss(h), and the posterior must give the two
    together the weight that the prior does.

    Args:
        risk: The empirical Gibbs risk, in [0, 1].
        n: The number of examples that the voters never saw.
        delta: The probability of failure.
    """
    return seeger(risk, 0, n, delta)


def aligned_c_bound(
    risk: ArrayLike, disagreement: ArrayLike, n: ArrayLike, delta: ArrayLike
) -> Array:
    """`c_bound` with no KL term, for a posterior that meets the condition in `aligned`.

    That is, each voter and its negation together have the same weight as under the prior.
    """
    return c_bound(risk, disagreement, 0, n, delta)


def dirichlet_margin(
    risk: ArrayLike,
    concentration: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    margin: ArrayLike = 0.0,
    classes: ArrayLike = 2,
) -> Array:
    """A bound on the error of the vote whose weights are the mean of a Dirichlet posterior.

    It is `seeger` divided by I_{½+γ}(A/K, A/K), where I is the incomplete beta function.

    Args:
        risk: How often a vote with drawn weights fails to win by `margin`, as computed by
            `models.vote.dirichlet_risk`.
        concentration: A, the total of the posterior's concentrations. It may depend on the data.
        kl: KL(posterior‖prior).
        n: The number of examples that the voters never saw.
        delta: The probability of failure.
        margin: γ, in [0, 0.49], fixed beforehand. At 0 the result is twice `seeger`.
        classes: K. It is 2 if the risk compares the true class's weight with that of all wrong
            classes together. If with each wrong class alone, it is the number of classes that the
            voters can predict.

    Example:
        >>> print(f"{dirichlet_margin(0.1, 200, 5, 1000, 0.05, margin=0.1):.4f}")
        0.1523
    """
    options: dict[str, Any] = {"margin": (margin, MARGIN), "classes": (classes, _CLASSES)}
    s = statistics(risk, kl, n, delta, concentration=(concentration, POSITIVE), **options)
    bound = upper_root(s.risk, radius(s, "xi"))
    return s.finish(pad(bound / _chance_of_miss(**s.options)), trivial=2)


@jax.jit
def _chance_of_miss(concentration: Array, margin: Array, classes: ArrayLike) -> Array:
    """Bound from below how often a drawn vote fails to win by `margin` where the mean vote errs.

    The result is the incomplete beta function I_{½+margin}(a, a) at a = concentration/classes,
    rounded down. It grows with a, so a is safely capped where `beta_cdf` stops being exact.
    """
    each = at_most(concentration / classes, MOST_CONCENTRATION / 2)
    chance = jnp.where(each < 1e-9, 0.5, beta_cdf(0.5 + margin, each, each))
    return chance * (1 - jnp.finfo(chance.dtype).eps * (32 + 32 * jnp.sqrt(each)))


def _pair_radius(s: Statistics, pairs: Array) -> Array:
    return radius(dataclasses.replace(s, kl=2 * s.kl, n=pairs), "xi")


@jax.jit
def _cantelli(s: Statistics) -> Array:
    c = radius(s, "xi")
    second = upper_root(s.options["tandem"], _pair_radius(s, s.options["pairs"]))

    def at(first: Array, sign: int) -> Array:
        """The bound at Gibbs risk `first` and the best μ of this sign (4·tandem loss at μ = 0)."""
        variance, room = second - first**2, 0.5 - first
        usable = (room > 0) & (variance > 0) & (sign * (first / 2 - second) > 0)
        variance = jnp.where(usable, variance + 4 * jnp.finfo(c.dtype).eps * second, 1)
        return jnp.where(usable, variance / (variance + room**2), 4 * second)

    positive, negative = at(lower_root(s.risk, c), 1), at(upper_root(s.risk, c), -1)
    return s.finish(pad(at_most(positive, negative)), trivial=4)


@jax.jit
def _c_bound(s: Statistics) -> Array:
    first = 1 - 2 * upper_root(s.risk, radius(s, "xi"))
    second = 1 - 2 * lower_root(s.options["disagreement"], _pair_radius(s, s.options["pairs"]))
    # True moments have second ≥ first². If these do not, the trivial bound 1 is returned.
    usable = (first > 0) & (second >= first**2)
    bound = 1 - first**2 / jnp.where(usable, second, 1) + 8 * jnp.finfo(first.dtype).eps
    return s.finish(jnp.where(usable, bound, 1), trivial=1)


def exponential_loss(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, gamma: ArrayLike = 1.0
) -> Array:
    """A bound on E exp(−M/γ) for a vote's margin M, and so on the error of the vote.

    Args:
        risk: The sample's mean of that loss, which may exceed 1. For two classes and voters h in
            [−1, 1], the margin is M = y·E h(x).
        kl: KL(posterior‖prior).
        n: The number of examples that the voters never saw.
        delta: The probability of failure.
        gamma: γ, chosen without those examples or from a list that is charged.
    """
    s = statistics(risk, kl, n, delta, NON_NEGATIVE, gamma=(gamma, GAMMA))
    rate = 1 / s.options["gamma"]
    return _of_series(s, jnp.exp(rate) * one_minus_exp(rate), rate / one_minus_exp(rate), 0)


def quadratic_loss(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    gamma: ArrayLike = 1.0,
    size: ArrayLike = 0,
) -> Array:
    """A bound on E (1 − M/γ)² for a vote's margin M, and so on the error of the vote.

    Args:
        risk: The sample's mean of that loss, which may exceed 1. For two classes and voters h in
            [−1, 1], the margin is M = y·E h(x).
        kl: KL(posterior‖prior), or 0 for a posterior that is `aligned`.
        n: The number of examples.
        delta: The probability of failure.
        gamma: γ, chosen without those examples or from a list that is charged.
        size: The most examples from which one voter is built, as in `sample_compression`.
    """
    s = statistics(risk, kl, n, delta, NON_NEGATIVE, gamma=(gamma, GAMMA), size=(size, SIZE))
    gamma, size = s.options["gamma"], s.options["size"]
    return _of_series(s, (2 + 1 / gamma) / gamma, (2 * gamma + 2) / (2 * gamma + 1), 2 * size)


def _of_series(s: Statistics, total: Array, degree: Array, size: ArrayLike) -> Array:
    """Bound the mean of a loss 1 + Σ aₖ(−M)ᵏ of the margin M, for two classes.

    That loss is an affine function of the Gibbs risk of a product of k voters, with k drawn in
    proportion to aₖ. The KL of the product is the mean k times the KL of one voter.

    Args:
        total: Σ aₖ.
        degree: The mean k.
        size: The most examples from which one product of voters is built.
    """
    gibbs = at_most(0.5 + (s.risk - 1) / (2 * total), 1)
    product = dataclasses.replace(s, risk=jnp.where(gibbs < 0, 0, gibbs), kl=degree * s.kl)
    gap = compressed_root(product, size) - gibbs + 16 * jnp.finfo(gibbs.dtype).eps
    return s.finish(pad(s.risk + 2 * total * gap, 4), trivial=1 + total)
