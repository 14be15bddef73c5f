"""The bounds for independent examples, at the posterior that leaves each the least room."""

import dataclasses
from functools import partial

import numpy as np
from scipy import special

import pbjax as pb
from audits._adversary import RIVALS, averaged, jointly, lower, luckiest, worst
from audits._mistakes import bounds
from audits.case import DELTA, Case, Trials
from pbjax.certificates._theorems import curvature_of


@dataclasses.dataclass(frozen=True)
class _Dice:
    """Hypotheses whose losses are independent, and all have one law on a few values."""

    hypotheses: int
    n: int
    values: tuple[float, ...]
    chances: tuple[float, ...]

    @property
    def risk(self) -> float:
        return float(np.dot(self.values, self.chances))

    @property
    def variance(self) -> float:
        return float(np.dot(np.square(self.values), self.chances)) - self.risk**2

    def frequencies(self, rng: np.random.Generator, repetitions: int) -> np.ndarray:
        """Of each value, for each repetition and hypothesis."""
        return rng.multinomial(self.n, self.chances, (repetitions, self.hypotheses)) / self.n


def _coins(hypotheses: int, n: int, risk: float) -> _Dice:
    return _Dice(hypotheses, n, (0, 1), (1 - risk, risk))


def pinsker(risk: np.ndarray, kl: np.ndarray, n: int, delta: float) -> np.ndarray:
    """A bound of one's own. For the comparator 2(p − q)², the moment is at most 2√n."""
    cost = (kl + np.log(2 * np.sqrt(n) / delta)) / n
    return pb.comparator_inverse(lambda q, p: 2 * (p - q) ** 2, risk, cost)


def _of_the_mean(dice: _Dice, rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    risks = dice.frequencies(rng, repetitions) @ dice.values
    weights, kl = luckiest(-risks)
    rest = kl, dice.n, DELTA
    risk, unlucky = averaged(weights, risks), averaged(luckiest(risks)[0], risks)
    # The best C and λ for one hypothesis whose bound just fails, which needs no sample.
    edge = float(pb.kl_inverse_lower(dice.risk, np.log(dice.hypotheses / DELTA) / dice.n))
    c = min(8, special.logit(dice.risk) - special.logit(edge))
    lam = np.sqrt(8 * dice.n * np.log(dice.hypotheses / DELTA))
    tuned = np.linspace(0.1, 1.9, 10)[:, None, None]
    found = {
        "`seeger_objective`": -np.expm1(-bounds.seeger_objective(risk, *rest)),
        "`mcallester`": bounds.mcallester(risk, *rest),
        "`relaxed_kl`": bounds.relaxed_kl(risk, *rest),
        "`quadratic`": bounds.quadratic(risk, *rest),
        "`pac_bayes_lambda`, tuned λ": bounds.pac_bayes_lambda(risk, *rest, lam=tuned).min(axis=0),
        "`catoni`, fixed C": bounds.catoni(risk, *rest, c=c),
        "`hoeffding`, fixed λ": bounds.hoeffding(risk, *rest, lam=lam),
        "`hoeffding`, grid": bounds.hoeffding(risk, *rest),
        "`comparator_inverse`, in a bound": bounds.like(pinsker)(risk, *rest),
    }
    ends = (
        worst(Trials.upper(bounds.seeger(risk, *rest), dice.risk)),
        worst(lower(bounds.seeger(unlucky, *rest, side="lower"), dice.risk)),
    )
    trials = {name: worst(Trials.upper(bound, dice.risk)) for name, bound in found.items()}
    return {"`seeger`, both sides": jointly(*ends), **trials}


def _of_the_spread(dice: _Dice, rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    shares, values = dice.frequencies(rng, repetitions), np.array(dice.values)
    risks, squares, excesses = (shares @ x for x in (values, values**2, (values - 0.5).clip(0)))
    variances = (squares - risks**2) * dice.n / (dice.n - 1)
    weights, kl = luckiest(-risks)
    risk, square, excess, variance = (
        averaged(weights, x) for x in (risks, squares, excesses, variances)
    )
    rest, curvature = (kl, dice.n, DELTA), averaged(weights, shares @ curvature_of(values, 0.9))
    found = {
        "`bernstein`": bounds.bernstein(risk, dice.variance, *rest),
        "`empirical_bernstein`": bounds.empirical_bernstein(risk, variance, *rest),
        "`empirical_bernstein`, closed": bounds.empirical_bernstein(
            risk, variance, *rest, form="closed"
        ),
        "`unexpected_bernstein`": bounds.unexpected_bernstein(risk, square, *rest),
        "`fixed_stake`": bounds.fixed_stake(risk, curvature, *rest, lam=0.9),
        "`bet`": bounds.bet(risk, curvature, *rest, lam=0.9),
        "`kl_variance`": bounds.kl_variance(risk, (square - risk**2).clip(0), *rest),
        "`split_kl`": bounds.split_kl(risk, excess, *rest),
    }
    trials = {name: worst(Trials.upper(bound, dice.risk)) for name, bound in found.items()}
    calmest = bounds.variance(averaged(luckiest(-variances)[0], variances), *rest)
    return {**trials, "`variance`": worst(Trials.upper(4 * calmest, 4 * dice.variance))}


def _of_one(dice: _Dice, rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    """The bounds that hold for one hypothesis or one posterior, which the sample picks."""
    risks, n, size = dice.frequencies(rng, repetitions) @ dice.values, dice.n, dice.hypotheses
    best, gamma = risks.min(axis=1), np.sqrt(n)
    log_weights = special.log_softmax(-n * risks, axis=1)
    drawn = np.arange(repetitions), np.argmax(log_weights + rng.gumbel(size=risks.shape), axis=1)
    gibbs = np.sum(special.softmax(-gamma * risks, axis=1) * risks, axis=1).clip(0, 1)
    found = {
        "`test_set`": bounds.test_set(np.round(best * n), n, DELTA / size),
        "`occam`": bounds.occam(best, np.log(size), n, DELTA),
        "`disintegrated`": bounds.disintegrated(
            risks[drawn], log_weights[drawn] + np.log(size), n, DELTA
        ),
        "`weighted_draws`": bounds.weighted_draws(
            risks[drawn], log_weights[drawn] + np.log(size), n, DELTA, c=1.0
        ),
        "`lever`": bounds.lever(gibbs, gamma, n, DELTA),
    }
    return {name: Trials.upper(bound, dice.risk) for name, bound in found.items()}


def _all(dice: _Dice, rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    runs = _of_the_mean, _of_the_spread, _of_one
    return {k: v for run in runs for k, v in run(dice, rng, repetitions).items()}


# Some hypothesis makes no error with a probability just below δ, where `occam` is exact.
_FLAWLESS = _coins(RIVALS, 100, 1 - (0.995 * DELTA / RIVALS) ** (1 / 100))
_NOISE = _coins(64, 50, 0.5)
_ABSTAINING = _Dice(RIVALS, 400, (0, 0.5, 1), (0.02, 0.96, 0.02))

CASES = [
    Case("8 models that often make no error, n = 100", partial(_all, _FLAWLESS), 10_000),
    Case("64 fair coins, n = 50", partial(_of_the_mean, _NOISE), 10_000, quick=1000),
    Case("The best of 64 fair coins, n = 10", partial(_of_one, _coins(64, 10, 0.5)), 10_000),
    Case("8 models that mostly abstain, n = 400", partial(_of_the_spread, _ABSTAINING), 10_000),
]
