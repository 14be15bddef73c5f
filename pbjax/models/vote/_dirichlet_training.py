"""Training and certifying a Dirichlet over the weights of voters, from their numbered votes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.checks import Domain, check_list, one_of
from pbjax._numerics.precision import float64
from pbjax._numerics.special import normal_tail
from pbjax._rows import Counted, Rows
from pbjax.bounds._votes import MARGIN
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, error_rate
from pbjax.certificates._theorems import PREDICTORS
from pbjax.models.vote._dirichlet_risk import dirichlet_risk
from pbjax.optimize import minimize
from pbjax.posteriors import Dirichlet
from pbjax.predictors import Predictor
from pbjax.problems import Problem

CONCENTRATIONS = tuple(4.0**k for k in range(9))
MARGINS = tuple(float(f"{0.4 * 2 ** (-k / 2):.2g}") for k in range(16))
_CONCENTRATION = Domain("between 0.001 and 500,000", lambda x: (x >= 1e-3) & (x <= 5e5))
_MOST_AT_ONCE = 1 << 24  # votes
_STEPS, _TOLERANCE = 100, 1e-2
_PATIENCE = 1.1  # a walk ends at this many times the least objective so far
_Ends = tuple[float, float]


class Trained(NamedTuple):
    """A posterior with its certificate, and the bound that equal weights would have had."""

    posterior: Dirichlet
    certificate: Certificate
    untrained_bound: float


class _Candidate(NamedTuple):
    """A posterior, and the entries of the lists that it is held against.

    Attributes:
        concentration: The prior's total.
        margin: γ, which is 0 for the Gibbs predictor.
    """

    posterior: Dirichlet
    concentration: float
    margin: float

    def under(self, concentration: float) -> Self:
        """A start for another prior. Under a more concentrated one, it is as much more so."""
        growth = max(1, concentration / self.concentration)
        posterior = Dirichlet(np.asarray(self.posterior.log_concentration) + np.log(growth))
        return self._replace(posterior=posterior, concentration=concentration)


@dataclasses.dataclass(frozen=True)
class Lists:
    """The predictor, and the lists from which its bound picks."""

    predictor: str
    concentrations: np.ndarray
    margins: np.ndarray

    @classmethod
    def checked(cls, predictor: str, concentration: Any, margin: Any) -> Self:
        """None stands for the default list."""
        one_of("predictor", predictor, PREDICTORS)
        if predictor == "gibbs" and margin is not None:
            raise ValueError("margin is for the deterministic predictor, and not the Gibbs one")
        margin = 0 if predictor == "gibbs" else MARGINS if margin is None else margin
        concentration = CONCENTRATIONS if concentration is None else concentration
        concentrations = check_list("concentration", concentration, _CONCENTRATION)
        return cls(predictor, concentrations, check_list("margin", margin, MARGIN))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """The votes on the bound's rows, and the settings under which they are certified.

    Attributes:
        votes: Rows × voters: the classes, numbered from 0.
        y: Each row's class.
        rows: Their groups and copies, which the votes cannot show.
        n_classes: The number of classes that the voters can name on any row, if that is known
            without these rows.
        ledger: With the caller's own choices.
        assumptions: Those about where the voters came from.
    """

    votes: np.ndarray
    y: np.ndarray
    rows: Rows
    n_classes: int | None
    lists: Lists
    ledger: Ledger
    assumptions: Sequence[str]

    def run(self) -> Trained:
        """The best of the candidates, all of which the ledger covers."""
        # Pooling the rivals or meeting them singly gives two bounds on the Gibbs predictor's one
        # loss. For the mean vote they are two losses, and so a choice.
        most = max(2, self.n_classes or 2)
        ways = [max(2, self.labels)] if self.lists.predictor == "gibbs" else sorted({2, most})
        lengths = {
            "concentration": len(self.lists.concentrations),
            "margin": len(self.lists.margins),
            "rivals pooled or not": len(ways),
        }
        searches = [_Search(self, classes, self.ledger.charging(lengths)) for classes in ways]
        with float64():
            trained = [search.certified(search.best()) for search in searches]
            untrained = [search.certified(search.equal_weights()) for search in searches]
        posterior, certificate = min(trained + untrained, key=lambda pair: pair[1].bound)
        return Trained(posterior, certificate, min(each.bound for _, each in untrained))

    @functools.cached_property
    def labels(self) -> int:
        """The number of classes that occur on these rows."""
        return int(max(self.votes.max(), self.y.max())) + 1


@dataclasses.dataclass(frozen=True)
class _Search:
    """The search through the lists for one way to count a miss.

    Attributes:
        classes: 2 pools the voters that err. More meets each of that many classes singly.
        ledger: With all the lists charged.
    """

    training: Training
    classes: int
    ledger: Ledger

    def best(self) -> _Candidate:
        """Walk the list of priors with no margin, walk it again with a free one, and round that.

        A sparse prior has many local minima, since it drops a voter for good. So each training
        starts where the last one ended, and the voters are thinned out gradually. A margin would
        hold them all in place, so it comes later.
        """
        lists = self.training.lists
        flattest = _nearest(lists.concentrations, self.training.votes.shape[1])
        best = self._walk(_Candidate(self._prior(flattest), flattest, 0.0), (0, 0))
        if lists.margins[-1] > 0:
            best = self._walk(best, (lists.margins[0], lists.margins[-1]))
        if len(lists.margins) > 1:
            margin = _nearest(lists.margins, best.margin)
            best = self._descend(best, (margin, margin))[1]
        return best

    def equal_weights(self) -> _Candidate:
        """The most concentrated prior, with the listed margin that suits it."""
        lists = self.training.lists
        prior = self._prior(total := lists.concentrations[-1])
        return _Candidate(prior, total, _nearest(lists.margins, 2.5 * float(self._unit(prior))))

    def certified(self, candidate: _Candidate) -> tuple[Dirichlet, Certificate]:
        certify = functools.partial(self._certificate, candidate)
        return candidate.posterior, self.training.rows.certified(certify)

    def _certificate(self, candidate: _Candidate, counted: Counted) -> Certificate:
        posterior, concentration, margin = candidate
        training = self.training
        data = training.votes[counted.rows], training.y[counted.rows]
        problem = self._problem(self._prior(concentration), margin, data, counted.rows)
        gibbs = problem.certify(posterior)
        if training.lists.predictor == "gibbs":
            return gibbs
        claim = Claim(
            n=problem.n,
            bound=functools.partial(bounds.dirichlet_margin, margin=margin, classes=self.classes),
            predictor=Predictor("vote"),
            quantity=error_rate("" if training.rows.groups is None else "per group"),
            rounding=PRODUCTS,
        )
        assumptions = [*training.rows.assumptions, *training.assumptions, *claim.theorem.further]
        statistics = {"concentration": posterior.concentration.sum()}
        evidence = Evidence(gibbs.empirical_risk, gibbs.kl, statistics)
        return claim.but(assumptions=assumptions).certify(evidence, gibbs.ledger)

    def _prior(self, concentration: float) -> Dirichlet:
        voters = self.training.votes.shape[1]
        return Dirichlet(np.full(voters, np.log(concentration / voters)))

    def _problem(self, prior: Dirichlet, margin: Any, data: Any, counted: Any) -> Problem:
        """The problem of one bound, on the votes and labels of the rows at these positions."""
        training = self.training
        rows = training.rows.take(counted).with_data(data)
        rows.copies = rows.is_original = None
        n_classes = None if self.classes == 2 else training.labels
        margin = jnp.reshape(margin, 1)  # as an array, it shares the compiled code
        return Problem.exact(
            lambda posterior, batch: dirichlet_risk(
                posterior, *batch, n_classes=n_classes, margin=margin[0]
            ),
            rows,
            prior,
            delta=self.ledger.total,
            quantity=error_rate("" if training.rows.groups is None else "per group").name,
            choices=self.ledger.choices,
            assumptions=training.assumptions,
        )

    def _walk(self, start: _Candidate, ends: _Ends) -> _Candidate:
        """Train under the prior of `start`, and go each way along the list until it gets worse."""
        listed, found = self.training.lists.concentrations, [self._descend(start, ends)]
        lower, higher = listed[listed < start.concentration], listed[listed > start.concentration]
        for way in (lower[::-1], higher):
            last = found[0][1]
            for concentration in way:
                value, last = self._descend(last.under(concentration), ends)
                found.append((value, last))
                if not value < _PATIENCE * min(each for each, _ in found):
                    break
        return min(found, key=lambda pair: pair[0])[1]

    def _descend(self, start: _Candidate, ends: _Ends) -> tuple[float, _Candidate]:
        """The least objective near `start`, with the margin free between the two `ends`."""
        unit = float(self._unit(start.posterior))
        # Beyond an end, the margin would have no slope.
        margin = np.clip(start.margin or unit / 2, 1.01 * ends[0], 0.99 * ends[1]) or unit
        rows = self.training.votes, self.training.y
        fit = minimize(
            self._objective,
            (start.posterior, np.log(margin / unit)),
            data=(self._prior(start.concentration), np.array(ends, float), rows),
            steps=_STEPS,
            tol=_TOLERANCE,
            progress=False,
        )
        posterior, log_units = jax.tree.map(np.asarray, fit.params)
        margin = np.clip(np.exp(log_units) * float(self._unit(posterior)), *ends)
        return float(fit.value), _Candidate(posterior, start.concentration, float(margin))

    @functools.cached_property
    def _objective(self) -> Callable[..., Array]:
        """Of a posterior and the logarithm of its margin in `_unit`. It is traced only once."""
        # One batch is quicker than blocks, but counts all rows alike.
        training = self.training
        is_one_batch = training.rows.groups is None and training.votes.size <= _MOST_AT_ONCE

        @jax.jit
        def objective(params: Any, data: Any) -> Array:
            (posterior, log_units), (prior, ends, rows) = params, data
            unit = self._unit(posterior)
            margin = jnp.clip(jnp.exp(log_units) * unit, *ends)
            problem = self._problem(prior, margin, rows, slice(None))
            value = problem.objective(posterior, batch=rows if is_one_batch else None)
            # The bound's divisor is near this normal tail, which is far quicker to compile.
            return value / normal_tail(-margin / unit)

        return objective

    def _unit(self, posterior: Dirichlet) -> Any:
        """The deviation of the share of one of two tied classes, by which a margin is judged."""
        return (4 + 8 * posterior.concentration.sum() / self.classes) ** -0.5


def _nearest(listed: np.ndarray, value: float) -> float:
    """By ratio, as the lists are geometric."""
    return float(listed[np.argmin(abs(listed - value) / (listed + value + 1e-300))])
