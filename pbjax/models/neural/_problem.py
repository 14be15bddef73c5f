"""A classifier's error rate as a `Problem`."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics import trees
from pbjax._numerics.precision import float64
from pbjax.certificates import Ledger
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.certificates._theorems import Bound
from pbjax.models._sample import Sample
from pbjax.models.neural._network import Apply, Network, whole_model
from pbjax.models.neural._priors import (
    GridPrior,
    charge_index,
    distribution_of,
    grid_kl,
    named_prior,
    nearest_index,
)
from pbjax.models.neural._result import CertifiedNetwork, certified_network
from pbjax.models.neural._rows import checked_rows
from pbjax.models.neural._scoring import Mistakes, Surrogate
from pbjax.models.neural._start import require_fresh_statistics
from pbjax.posteriors._coordinates import Coordinates
from pbjax.posteriors._protocol import assumptions_of_trust
from pbjax.problems import Problem
from pbjax.problems._draws import DRAWS
from pbjax.problems._losses import to_float64

UNSEEN = (
    "The prior, the model, the weights that it started from and any preprocessing were settled "
    "without those examples, but for the choices charged."
)


class SampleProblem(Problem):
    """The error rate of a network on rows that are already checked. Options go to `Problem`."""

    def __init__(
        self,
        network: Network,
        sample: Sample,
        prior: Any,
        *,
        surrogate: Surrogate | None = None,
        **options: Any,
    ) -> None:
        mistakes, data = Mistakes(network, surrogate), (sample.inputs.tree, sample.labels)
        rows = sample.rows.with_data(data)
        super().__init__(mistakes.loss, rows, prior, surrogate=surrogate, **options)
        self._loss, self._network, self._sample = mistakes, network, sample
        if self._claim.theorem.is_usual:
            self._claims = [self._claim.but(quantity=sample.quantity)]

    def _trusted(self, posterior: Any) -> tuple[str, ...]:
        is_grid = isinstance(self.prior, GridPrior)
        return assumptions_of_trust(posterior, self.prior.family(0.0) if is_grid else self.prior)

    def _kl(self, posterior: Any, prior: Any) -> Array:
        """A draw's fixed leaves are never read here, so flags stand in for them at no cost."""
        if trees.comes_from(posterior, "pbjax.posteriors") and "mean" in vars(posterior):
            leaves, layout = trees.flatten(posterior.mean)
            pairs = zip(leaves, Coordinates(posterior.mean).are_random, strict=True)
            mean = layout.build([leaf if is_random else False for leaf, is_random in pairs])
            posterior = dataclasses.replace(posterior, mean=mean)
        if isinstance(prior, GridPrior):
            return grid_kl(posterior, prior)
        return super()._kl(posterior, prior)

    def _picked_prior(self, posterior: Any, ledger: Ledger) -> tuple[Any, Ledger]:
        prior = self._with_index(posterior)
        return distribution_of(prior), charge_index(ledger, prior)

    def _with_index(self, posterior: Any) -> Any:
        """The prior. If that is a grid without an index, it gets the best for this posterior."""
        if not isinstance(self.prior, GridPrior) or self.prior.index:
            return self.prior
        with float64():
            index = float(nearest_index(to_float64(posterior), self.prior))
        return dataclasses.replace(self.prior, index=int(index) if np.isfinite(index) else 1)


class NetworkProblem(SampleProblem):
    """A `Problem` whose loss is a classifier's error rate, with a surrogate ready for training.

    Its rows are `(X, y)`, and so is a batch. The posterior may be of any family whose draws are
    shaped like the model. Every prediction is made in the model's own floating-point type.

    Args:
        apply_fn: `apply_fn(params, x)` gives a batch's scores, rows × classes.
        X: Rows that played no part in the prior, in the fixed leaves or in any preprocessing.
            The second part of `Rows((X, y)).split` also knows which of them repeat the first's.
        y: Their classes, numbered from 0, or None beside a `Rows`.
        prior: A distribution over the model's leaves, or over some of them. A `GridPrior` without
            an index follows the posterior, and the certificate pays for the scale that it takes.
        params: The whole model, if the prior's mean is not that.
        delta: The total probability of failure.
        surrogate: `surrogate(scores, labels)` gives a loss in [0, 1] for each row of a batch. The
            default is a softmax of rescaled scores.
        bound: As in `Problem`.
        groups: For each row, the subject that it belongs to. Each group then counts once.
        choices: The lists from which anything that changes the prior was picked with these rows.
        mc_fraction: The part of `delta` that pays for estimating the error by sampling.
        held_out: Vouches that the model's running statistics saw other rows alone. Without it, any
            that have been updated are refused.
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
        mc_fraction: float = MC_FRACTION,
        held_out: bool = False,
    ) -> None:
        mean = getattr(prior, "mean", None)
        if params is None and (mean is None or inspect.ismethod(mean)):
            raise TypeError(f"a {type(prior).__name__} has no mean: give the model as params")
        network = Network.of(apply_fn, whole_model(mean, params))
        if not held_out:
            require_fresh_statistics(network)
        given = checked_rows(network, {}, X, y, groups)
        super().__init__(
            network,
            Sample.of(*given, given.rows.members[0]),
            prior,
            surrogate=surrogate,
            delta=delta,
            bound=bound,
            choices=choices,
            mc_fraction=mc_fraction,
        )

    def certify_network(
        self,
        posterior: Any,
        *,
        key: Array,
        draws: int = DRAWS,
        compared: Mapping[str, int] | None = None,
        progress: bool = True,
    ) -> CertifiedNetwork:
        """`certify`, with the certified network itself, which predicts and can be saved.

        The posterior is a `Gaussian` or a `Laplace`, and the prior is of the same family.
        """
        posterior = self._loss.in_precision(posterior)
        own = self._network
        network, named = Network.around(own.apply_fn, posterior, "posterior", own.params)
        prior = named_prior(self._with_index(posterior), named.mean, network.aliases)
        certificate = self.certify(
            posterior, key=key, draws=draws, compared=compared, progress=progress
        )
        return certified_network(network.at(named.mean), [prior, named], certificate, self._sample)
