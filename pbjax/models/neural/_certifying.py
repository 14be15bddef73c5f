"""A classifier's error rate as a `Problem`, and certificates for posteriors that are trained."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds, predictors
from pbjax._jaxpr.compilation import digest
from pbjax._numerics import trees
from pbjax._numerics.arrays import generator_for, key_for
from pbjax._numerics.checks import count
from pbjax._numerics.precision import float64
from pbjax._rows import Counted, column
from pbjax.certificates import (
    EXACT,
    Bound,
    Certificate,
    Claim,
    Evidence,
    Ledger,
    Quantity,
    as_function,
    error_rate,
    recursion,
    theorem_of,
)
from pbjax.models._networks.network import Apply, Network, Surrogate, shuffled
from pbjax.models._networks.start import require_fresh_statistics, require_rows_outside
from pbjax.models.neural._distributions import (
    LOG_STEP,
    LOG_TOP,
    Distribution,
    GridPrior,
    PickedPrior,
    Prior,
    by_name,
    charge_prior,
    distribution_of,
    index_weight,
    kl_by_leaf,
    named_prior,
    nearest_index,
    network_around,
    require_fixed_in_prior,
    whole_model,
)
from pbjax.models.neural._result import CertifiedNetwork, certified_network
from pbjax.posteriors import RandomCoordinates
from pbjax.problems import DRAWS, Certified, Problem, Rows

_UNSEEN = "Nor did the model or the weights that it started from owe anything to those examples."
_UNSEEN_BY_STAGE = (
    "The stages were assigned without looking at the data. The first prior, the model and its "
    "fixed leaves were settled without any rows, and each posterior without those of later "
    "stages, but for the choices charged.",
    "The key was not picked for its result, and the posteriors were fixed before the draws.",
)


def problem_options(rows: Rows, bound: str | Bound = bounds.seeger) -> dict[str, Any]:
    """The bound, quantity and assumptions to give a `Problem` for a network's error rate."""
    is_usual = theorem_of(as_function(bound)).is_usual
    quantity = error_rate("" if rows.groups is None else "per group") if is_usual else None
    return {"bound": bound, "quantity": quantity, "assumptions": [_UNSEEN]}


def problem_of(
    network: Network,
    rows: Rows,
    prior: Prior,
    ledger: Ledger,
    surrogate: Surrogate | None = None,
    **options: Any,
) -> Problem:
    """Build the `Problem` for a network's error rate, charging δ for picking the prior."""
    options |= problem_options(rows, options.get("bound", bounds.seeger))
    given = network.mistakes(surrogate), rows, distribution_of(prior)
    return Problem(*given, delta=charge_prior(ledger, prior), **options)


class NetworkProblem(Problem):
    """A `Problem` whose loss is a classifier's error rate, with a surrogate ready for training.

    Its rows are `(X, y)`, and so is a batch. The posterior may be of any family whose draws are
    shaped like the model. Every prediction is made in the model's own floating-point type.
    The arguments that are not listed here are those of `certify_posterior`.

    Args:
        prior: A distribution over the model's leaves, or over some of them. A `GridPrior` without
            an index follows the posterior, and the certificate pays for the scale that it takes.
        params: The whole model, if the prior's mean is not that.
        surrogate: `surrogate(scores, labels)` gives a loss in [0, 1] for each row of a batch. The
            default is a softmax of rescaled scores.
        bound: As in `Problem`.
    """

    def __init__(
        self,
        apply_fn: Apply,
        X: Any,
        y: Any,
        prior: Any,
        *,
        params: Any = None,
        delta: float = 0.05,
        surrogate: Surrogate | None = None,
        bound: str | Bound = bounds.seeger,
        groups: Any = None,
        choices: Mapping[str, int] | None = None,
        mc_fraction: float = 0.2,
        held_out: bool = False,
    ) -> None:
        mean = getattr(prior, "mean", None)
        if params is None and (mean is None or inspect.ismethod(mean)):
            raise TypeError(f"a {type(prior).__name__} has no mean: give the model as params")
        network = Network.of(apply_fn, whole_model(mean, params))
        if not held_out:
            require_fresh_statistics(network)
        self._network, self._given = network.for_rows(X, y, groups)
        self._picked = prior if isinstance(prior, PickedPrior) else None
        super().__init__(
            network.mistakes(surrogate),
            self._given,
            prior.distribution if self._picked else prior,
            predict=network.predicted_class,
            delta=delta,
            choices=choices,
            mc_fraction=mc_fraction,
            **problem_options(self._given, bound),
        )
        self.ledger = charge_prior(self.ledger, self._picked)

    def divergence(self, posterior: Any, prior: Any) -> Array:
        """KL(posterior‖prior). A `GridPrior` adds the union-bound penalty for its scale."""
        posterior = _without_fixed_leaves(posterior)
        if not isinstance(prior, GridPrior):
            return super().divergence(posterior, prior)
        index = nearest_index(posterior, prior)
        kl = posterior.kl(prior.family(prior.mean, LOG_TOP - LOG_STEP * index))
        return kl - jnp.log(index_weight(index))

    def picked_prior(self, posterior: Any, ledger: Ledger) -> tuple[Any, Ledger]:
        """Return the prior to certify against, and the ledger charged for any grid index.

        A `GridPrior` without an index takes the scale that is nearest to the posterior.
        """
        prior = self._with_index(posterior)
        return distribution_of(prior), charge_prior(ledger, prior)

    def certify_network(
        self,
        posterior: Any,
        *,
        key: Array,
        draws: int = DRAWS,
        compared: Mapping[str, int] | None = None,
        progress: bool = True,
    ) -> CertifiedNetwork:
        """Certify the posterior, and return a `CertifiedNetwork`, which predicts and is savable.

        The posterior is a `Gaussian` or a `Laplace`, and the prior is of the same family.
        """
        own = self._network
        posterior = own.mistakes().in_precision(posterior)
        network, named = network_around(own.apply_fn, posterior, "posterior", own.params)
        prior = named_prior(self._picked or self._with_index(posterior), named, network.aliases)
        found = self.certify(posterior, key=key, draws=draws, compared=compared, progress=progress)
        certified = Certified(certificate=found, posterior=named)
        return certified_network(own, [prior], certified, self._given)

    def _with_index(self, posterior: Any) -> Any:
        """Return the prior, giving a `GridPrior` without an index the best for the posterior."""
        if not isinstance(self.prior, GridPrior) or self.prior.index:
            return self.prior
        if posterior is None:
            raise ValueError("weights are against one prior: give the GridPrior an index")
        with float64():
            index = float(nearest_index(_without_fixed_leaves(posterior), self.prior))
        return dataclasses.replace(self.prior, index=int(index) if np.isfinite(index) else 1)


def _without_fixed_leaves(posterior: Any) -> Any:
    """Replace the non-random leaves of a posterior's mean by False: networks never read them."""
    if not (trees.comes_from(posterior, "pbjax.posteriors") and "mean" in vars(posterior)):
        return posterior
    leaves, layout = trees.flatten(posterior.mean)
    pairs = zip(leaves, RandomCoordinates(posterior.mean).are_random, strict=True)
    mean = layout.build([leaf if is_random else False for leaf, is_random in pairs])
    return dataclasses.replace(posterior, mean=mean)


def certify_posterior(
    apply_fn: Apply,
    posterior: Distribution,
    prior: Prior,
    X: Any,
    y: Any,
    *,
    key: Array,
    params: Any = None,
    delta: float = 0.05,
    mc_fraction: float = 0.2,
    draws: int = DRAWS,
    bound: str | Bound = bounds.seeger,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    compared: Mapping[str, int] | None = None,
    held_out: bool = False,
    progress: bool = True,
) -> Certificate:
    """Bound the error rate of the network that draws fresh weights for every prediction.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        posterior: A `Gaussian` or `Laplace` over the model's leaves, or over some of them. It may
            have been trained in any way, on any rows.
        prior: Of the same family and leaves, or a `GridPrior`.
        X: Rows that played no part in the prior, in the fixed leaves or in any preprocessing.
            The second part of `Rows((X, y)).split` also knows which of them repeat the first's.
        y: Their classes, numbered from 0, or None beside a `Rows`.
        key: The source of the draws.
        params: The whole model, if the posterior covers only a part.
        delta: The total probability of failure.
        mc_fraction: The part of `delta` that pays for estimating the error by sampling.
        draws: The least number of draws. They are made in whole passes, one draw for each row.
        bound: A bound of `(risk, kl, n, delta)`.
        groups: For each row, the subject that it belongs to. Each group then counts once.
        choices: The lists from which anything that changes the prior was picked with these rows.
        compared: The lists of posteriors among whose certificates the best is kept.
        held_out: Vouches that the model's running statistics saw other rows alone. Without it, any
            that have been updated are refused.
        progress: Whether a long run shows a bar.
    """
    require_gibbs("bound", bound, may_take_spread=False)
    network, (prior, posterior) = _checked(apply_fn, prior, [posterior], params, held_out)
    ledger, (network, rows) = Ledger.of(delta, choices=choices), network.for_rows(X, y, groups)
    rows = shuffled(rows, key)  # as `train_and_certify` does, so that one key gives the same draws
    problem = problem_of(network, rows, prior, ledger, bound=bound, mc_fraction=mc_fraction)
    return problem.certify(posterior, key=key, draws=draws, compared=compared, progress=progress)


def certify_draw(
    apply_fn: Apply,
    posterior: Distribution,
    prior: Prior,
    X: Any,
    y: Any,
    *,
    key: Array,
    params: Any = None,
    delta: float = 0.05,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    held_out: bool = False,
) -> tuple[Any, Certificate]:
    """Draw one network from the posterior, and bound its error rate by the disintegrated bound.

    The arguments are those of `certify_posterior`. To keep the best of several calls, with other
    keys or other posteriors, charge their number: `choices={"draw": 5}`.

    Returns:
        The parameters that were drawn, for `apply_fn`, and their certificate.
    """
    network, (prior, posterior) = _checked(apply_fn, prior, [posterior], params, held_out)
    ledger, (network, rows) = Ledger.of(delta, choices=choices), network.for_rows(X, y, groups)
    problem = problem_of(network, rows, prior, ledger, predictor=predictors.one_draw())
    found = problem.certified(posterior, key=key)
    network = network.at(found.hypothesis)
    network.require_separate_rows(rows.data[0])
    return network.params, found.certificate


def certify_recursive(
    apply_fn: Apply,
    posteriors: Sequence[Distribution],
    prior: Prior,
    X: Any,
    y: Any,
    *,
    key: Array,
    stage_of_row: Any,
    params: Any = None,
    delta: float = 0.05,
    mc_fraction: float = 0.2,
    draws: int = DRAWS,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
    held_out: bool = False,
    progress: bool = True,
) -> Certificate:
    """Bound the last of a chain of posteriors, each the prior of the next, by Recursive PAC-Bayes.

    The other arguments are those of `certify_posterior`, and `draws` counts for each stage.

    Args:
        posteriors: One for each stage. None may have seen the rows of a later stage.
        prior: The first stage's prior, which saw no rows.
        stage_of_row: For each row its stage, counted from 0, assigned without looking at the data.
    """
    if not isinstance(posteriors, Sequence) or not posteriors:
        raise TypeError("posteriors must be a list with one posterior for each stage")
    ledger = Ledger.of(delta, choices=choices).sampling(mc_fraction)
    network, chain = _checked(apply_fn, prior, posteriors, params, held_out)
    network, rows = network.for_rows(X, y, groups)
    require_rows_outside(network, rows)
    stages, each = column("stage_of_row", stage_of_row, len(rows)), range(len(posteriors))
    if set(stages.tolist()) != set(each):
        raise ValueError(f"stage_of_row must hold each of 0 to {len(each) - 1}, and nothing else")
    if sum(rows.take(stages == stage).n for stage in each) > rows.n:
        raise ValueError("a group has rows in more than one stage")
    rows = rows.in_order(rows.members[0][np.argsort(stages[rows.members[0]], kind="stable")])
    rests = [rows.take(slice(np.sum(stages < stage), None)) for stage in each]
    return certify_stages(network, chain, rests, ledger, key, draws, progress)


def certify_stages(
    network: Network,
    chain: Sequence[Any],
    rests: Sequence[Rows],
    ledger: Ledger,
    key: Array,
    draws: int,
    progress: bool,
) -> Certificate:
    """Compute the Recursive PAC-Bayes certificate of a chain of posteriors, already checked.

    Args:
        chain: The first prior and then each stage's posterior, keyed by weight name.
        rests: For each stage, its rows and those of all later stages. Each is a suffix of one
            sample, so a row that repeats one of an earlier stage counts as a duplicate.
    """
    if isinstance(chain[0], PickedPrior):  # which was picked with the rows of every stage
        ledger, chain = charge_prior(ledger, chain[0]), [chain[0].distribution, *chain[1:]]
    each, loss = ledger.divided(len(rests)), network.mistakes()

    def of_stage(stage: int, rows: Rows) -> list[Certificate]:
        """Bound how often a stage's posterior errs, and how it compares with the previous one.

        Returns certificates on P(new loss ≥ old), P(error) and P(new > old). Stage 0 has P(error).
        """
        before, posterior = chain[stage : stage + 2]
        compared = [posterior, before] if stage else [posterior]
        # A posterior that changed after its draws were seen gets new ones.
        own = key_for(f"stage {stage} {digest(trees.flatten(compared)[0])}", key)
        options: Any = {"passes": -(-count("draws", draws) // rows.n), "progress": progress}
        new, *old = (
            loss.on_rows(
                q, rows, key=key_for(str(k), own), picks=generator_for("rows", own), **options
            )
            for k, q in enumerate(compared)
        )
        events = [new >= old[0], new, new > old[0]] if stage else [new]
        share = each.divided(3) if stage else charge_prior(each, before)
        claim = Claim(
            n=rows.n, quantity=Quantity("frequency"), assumptions=rows.assumptions, rounding=EXACT
        )
        kl = math.fsum(kl_by_leaf(posterior, before).values())
        return [claim.certify(Evidence(x.mean(), kl, draws=x.size), share) for x in events]

    def certify(counted: Counted) -> Certificate:
        is_all = len(counted.rows) == len(rests[0])
        own = rests if is_all else [rows.counting(rows.countings[-1]) for rows in rests]
        stages = [of_stage(stage, rows) for stage, rows in enumerate(own)]
        assumptions = [*own[0].assumptions, *_UNSEEN_BY_STAGE]
        quantity = problem_options(own[0])["quantity"]
        return recursion(stages, Ledger(ledger.shares), quantity.name, assumptions)

    return rests[0].certified(certify)


def require_gibbs(name: str, bound: str | Bound, *, may_take_spread: bool) -> None:
    """Raise unless `bound` bounds a Gibbs risk from a mean loss on independent rows and a KL."""
    theorem = theorem_of(as_function(bound))
    is_gibbs = theorem.is_usual and theorem.kl_argument == "kl"
    if not is_gibbs or (theorem.statistics and not may_take_spread):
        raise ValueError(
            f"{name} must bound a Gibbs risk by a mean loss on independent rows and a KL, "
            f"unlike {theorem.name}"
        )


def _checked(
    apply_fn: Apply,
    prior: Prior,
    posteriors: Sequence[Distribution],
    params: Any,
    held_out: bool,
) -> tuple[Network, list[Any]]:
    """Check the arguments. Return the network, and [prior, *posteriors] keyed by weight name."""
    network, first = network_around(apply_fn, posteriors[0], "posterior", params)
    if not held_out:
        require_fresh_statistics(network)
    chain = [first, *(by_name(q, "posterior", first.mean, network.aliases) for q in posteriors[1:])]
    priors = [named_prior(prior, posterior, network.aliases) for posterior in chain]
    if params is None:  # the fixed leaves then come from a posterior, which has seen the rows
        for posterior in posteriors:
            require_fixed_in_prior(posterior.mean, prior.mean)
    return network.at(first.mean), [priors[0], *chain]
