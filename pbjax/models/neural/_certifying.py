"""Certificates for posteriors that are already trained."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.arrays import generator_for, key_for
from pbjax._numerics.checks import count
from pbjax._rows import Counted, column
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._calling import as_function, statistic_names, theorem_of
from pbjax.certificates._claim import EXACT, SUMS, Claim, Evidence, Quantity
from pbjax.certificates._composite import combine
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.certificates._rules import ERRS, NO_BETTER, WORSE, stage_name
from pbjax.certificates._theorems import Bound
from pbjax.models._sample import Sample
from pbjax.models.neural._naming import (
    Distribution,
    Weights,
    by_name,
    family_of,
    require_fixed_in_prior,
)
from pbjax.models.neural._network import Apply, Network
from pbjax.models.neural._priors import (
    GridPrior,
    both_by_name,
    charge_index,
    distribution_of,
    named_prior,
    one_draw,
    total_kl,
)
from pbjax.models.neural._problem import UNSEEN, SampleProblem
from pbjax.models.neural._rows import FEW_ROWS, checked_rows
from pbjax.models.neural._scoring import drawn_classes, fixed_classes
from pbjax.models.neural._split import shuffled
from pbjax.models.neural._start import require_fresh_statistics, require_rows_outside
from pbjax.predictors import Predictor
from pbjax.problems._draws import DRAWS, purpose_of, whole_passes
from pbjax.problems._wording import FRESH_KEY

_UNSEEN_BY_STAGE = (
    "The stages were assigned without looking at the data. The first prior, the model and its "
    "fixed leaves were settled without any rows, and each posterior without those of later "
    "stages, but for the choices charged."
)


def certify_posterior(
    apply_fn: Apply,
    posterior: Distribution,
    prior: Distribution | GridPrior,
    X: Any,
    y: Any,
    *,
    key: Array,
    params: Any = None,
    delta: float = 0.05,
    mc_fraction: float = MC_FRACTION,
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
    bound = as_function(bound)
    require_gibbs("bound", bound)
    _require_paid_for([posterior], prior, params)
    network, posterior = _network(apply_fn, posterior, params, held_out=held_out)
    prior = named_prior(prior, posterior.mean, network.aliases)
    sample = shuffled(checked_rows(network, posterior.mean, X, y, groups), key)
    both_by_name(posterior, prior)  # they must be of one family
    problem = SampleProblem(
        network, sample, prior, delta=delta, bound=bound, choices=choices, mc_fraction=mc_fraction
    )
    return problem.certify(posterior, key=key, draws=draws, compared=compared, progress=progress)


def certify_draw(
    apply_fn: Apply,
    posterior: Distribution,
    prior: Distribution | GridPrior,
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
    ledger = Ledger.of(delta, choices=choices)
    _require_paid_for([posterior], prior, params)
    network, posterior = _network(apply_fn, posterior, params, held_out=held_out)
    prior = named_prior(prior, posterior.mean, network.aliases)
    sample = shuffled(checked_rows(network, posterior.mean, X, y, groups), key)
    require_rows_outside(network, sample.rows, sample.inputs, sample.labels)
    weights, certificate = certify_one_draw(network, posterior, prior, sample, ledger, key)
    return network.at(weights).params, certificate


def certify_recursive(
    apply_fn: Apply,
    posteriors: Sequence[Distribution],
    prior: Distribution | GridPrior,
    X: Any,
    y: Any,
    *,
    key: Array,
    stage_of_row: Any,
    params: Any = None,
    delta: float = 0.05,
    mc_fraction: float = MC_FRACTION,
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
    _require_paid_for(posteriors, prior, params)
    network, first = _network(apply_fn, posteriors[0], params, held_out=held_out)
    prior = named_prior(prior, first.mean, network.aliases)
    chain = [by_name(q, "posterior", first.mean, network.aliases) for q in posteriors]
    chain = [both_by_name(posterior, prior)[0] for posterior in chain]
    given = checked_rows(network, chain[0].mean, X, y, groups)
    require_rows_outside(network, *given)
    stages = column("stage_of_row", stage_of_row, len(given.rows))
    if set(stages.tolist()) != set(range(len(chain))):
        raise ValueError(f"stage_of_row must hold each of 0 to {len(chain) - 1}, and nothing else")
    if sum(given.rows.take(stages == stage).n for stage in range(len(chain))) > given.rows.n:
        raise ValueError("a group has rows in more than one stage")
    order = given.rows.members[0]
    sample = Sample.of(*given, order[np.argsort(stages[order], kind="stable")])
    samples = [sample.take(slice(np.sum(stages < stage), None)) for stage in range(len(chain))]
    return certify_stages(network, [prior, *chain], samples, ledger, key, draws, progress)


def certify_one_draw(
    network: Network,
    posterior: Distribution,
    prior: Distribution | GridPrior,
    sample: Sample,
    ledger: Ledger,
    key: Array,
) -> tuple[Weights, Certificate]:
    """`certify_draw` on checked arguments, with distributions over named weights."""
    rng = generator_for(purpose_of("the one draw", posterior), key)
    weights, log_ratio = one_draw(*both_by_name(posterior, prior), rng)
    network.require_separate_rows(weights, sample.inputs[:FEW_ROWS].tree)
    mistakes = fixed_classes(network, weights, sample.inputs) != sample.labels
    claim = Claim(
        n=sample.n,
        bound=bounds.disintegrated,
        predictor=Predictor("deterministic"),
        quantity=sample.quantity,
        assumptions=[*sample.rows.assumptions, UNSEEN, *theorem_of(bounds.disintegrated).further],
        rounding=SUMS if sample.grouped else EXACT,
    )
    kl, statistics = total_kl(posterior, prior), {"log_ratio": log_ratio}

    def certify(counted: Counted) -> Certificate:
        evidence = Evidence(counted.mean(mistakes), kl, statistics)
        return claim.but(n=counted.n).certify(evidence, charge_index(ledger, prior))

    return weights, sample.rows.certified(certify)


def certify_stages(
    network: Network,
    chain: Sequence[Any],
    samples: Sequence[Sample],
    ledger: Ledger,
    key: Array,
    draws: int,
    progress: bool,
) -> Certificate:
    """`certify_recursive` on checked arguments.

    Args:
        chain: Over named weights, the first prior and then each stage's posterior.
        samples: For each stage, its rows and those of all later ones, as ever shorter ends of one
            sample. So a row that repeats one of an earlier stage is no original.
    """

    def certify(counted: Counted) -> Certificate:
        is_all = len(counted.rows) == len(samples[0].rows)
        own = samples if is_all else [x.take(x.rows.countings[-1].rows) for x in samples]
        return _recursion(network, chain, own, ledger, key, draws, progress)

    return samples[0].rows.certified(certify)


def _recursion(
    network: Network,
    chain: Sequence[Any],
    samples: Sequence[Sample],
    ledger: Ledger,
    key: Array,
    draws: int,
    progress: bool,
) -> Certificate:
    """The recursive certificate that counts every row of these samples."""

    def mistakes(stage: int, sample: Sample, *posteriors: Distribution) -> Iterator[np.ndarray]:
        """For each posterior, whether it errs on each row of the same passes."""
        purpose = purpose_of(f"stage {stage}", *posteriors)
        for k, posterior in enumerate(posteriors):
            numbers, classes = drawn_classes(
                network,
                posterior,
                sample.rows.with_data(sample.inputs.tree),
                key_for(f"draws {k} of {purpose}", key),
                total=whole_passes(count("draws", draws), sample.n),
                integers=generator_for(f"rows of {purpose}", key).integers,
                progress=progress,
            )
            yield classes != sample.labels[numbers]

    each, parts = ledger.divided(len(samples)), {}
    for stage, sample in enumerate(samples, 1):
        before, posterior = chain[stage - 1], chain[stage]
        if stage == 1:
            share, (errs,) = charge_index(each, before), mistakes(stage, sample, posterior)
            events = {ERRS: errs}
        else:
            share, (new, old) = each.divided(3), mistakes(stage, sample, posterior, before)
            events = {NO_BETTER: new >= old, ERRS: new, WORSE: new > old}
        claim = Claim(
            n=sample.n,
            quantity=Quantity("frequency"),
            assumptions=sample.rows.assumptions,
            rounding=EXACT,
        )
        kl = total_kl(posterior, before)
        for event, happened in events.items():
            evidence = Evidence(happened.mean(), kl, draws=happened.size)
            parts[stage_name(stage, event)] = claim.certify(evidence, share)
    first = samples[0]
    assumptions = [*first.rows.assumptions, _UNSEEN_BY_STAGE, FRESH_KEY]
    whole = combine(
        "recursive", parts, Ledger(ledger.shares), "gibbs", first.quantity.name, assumptions
    )
    return dataclasses.replace(whole, is_error_rate=True)


def require_gibbs(name: str, bound: Bound, statistics: Collection[str] = ()) -> None:
    """Raise unless this bounds a Gibbs risk, from its mean, a KL and at most these statistics."""
    theorem = theorem_of(bound)
    is_gibbs = theorem.is_usual and theorem.kl_argument == "kl"
    if not is_gibbs or set(statistic_names(bound)) - set(statistics):
        raise ValueError(
            f"{name} must bound a Gibbs risk by a mean loss on independent rows and a KL, "
            f"unlike {theorem.name}"
        )


def _network(
    apply_fn: Apply, posterior: Distribution, params: Any, *, held_out: bool = False
) -> tuple[Network, Distribution]:
    """The network, and the posterior over its named weights."""
    network, named = Network.around(apply_fn, posterior, "posterior", params)
    if not held_out:
        require_fresh_statistics(network)
    return network, named


def _require_paid_for(
    posteriors: Sequence[Distribution], prior: Distribution | GridPrior, params: Any
) -> None:
    """Without `params` the fixed leaves come from the posterior, which has seen the rows."""
    family_of(distribution_of(prior), "prior")
    for posterior in posteriors:
        family_of(posterior, "posterior")
        if params is None:
            require_fixed_in_prior(posterior.mean, prior.mean)
