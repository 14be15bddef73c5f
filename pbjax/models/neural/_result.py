"""`CertifiedNetwork`: a trained network with its certificate, which can be saved and loaded."""

import dataclasses
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import jax
import numpy as np
from jax import Array

from pbjax._numerics.arrays import key_for
from pbjax.certificates import Certificate
from pbjax.models._networks.network import Apply, Columns, Network, StoredWeights
from pbjax.models.neural._distributions import (
    Distribution,
    GridPrior,
    PickedPrior,
    Prior,
    by_name,
    kl_by_leaf,
    named_prior,
    shaped_like_model,
)
from pbjax.posteriors import Gaussian, Laplace
from pbjax.problems import Certified, Rows, WithCertificate
from pbjax.storage import FilePath, Stored, StoredAs, Variants


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CertifiedNetwork(WithCertificate, Stored, format="pbjax network", version=2, noun="network"):
    """A network with its guarantee. The certificate is about `predict`.

    Attributes:
        certificate: The guarantee.
        holdout: For comparison, the test-set bound of a learned prior's mean with all of δ, or
            None. To rely on both costs both δ.
        untrained_bound: The bound that a learned prior has if it is kept, or None.
        kl_by_leaf: The KL of `posterior`, by the path of each random leaf.
        seconds: How long `train_and_certify` took for the prior, the posterior and the certificate.
        bound_rows: The numbers of the rows that `prior` never saw. Only these can certify with it.
            If the rows came as a `Rows`, these are among its `index`.
    """

    certificate: Certificate
    holdout: Certificate | None = None
    untrained_bound: float | None = None
    kl_by_leaf: Mapping[str, float]
    seconds: Mapping[str, float]
    bound_rows: np.ndarray
    _network: Annotated[Network, StoredAs(StoredWeights)]
    _posterior: Annotated[Distribution, Variants(gaussian=Gaussian, laplace=Laplace)]
    _prior: Annotated[
        Prior, Variants(gaussian=Gaussian, laplace=Laplace, grid=GridPrior, picked=PickedPrior)
    ]
    _columns: Columns = None

    @property
    def params(self) -> Any:
        """A copy of the certified weights if deterministic, or else of the posterior's mean."""
        return self._network.params

    @property
    def posterior(self) -> Distribution:
        """The posterior, shaped like `params`, with None for every leaf that is not random."""
        return shaped_like_model(self._network, self._posterior)

    @property
    def prior(self) -> Prior:
        """The last stage's prior, shaped like `posterior`, with any charge for picking it."""
        return shaped_like_model(self._network, self._prior)

    def predict(self, X: Any, *, key: Array | None = None) -> np.ndarray:
        """Predict each row's class, or −1 if a score is NaN. Columns are matched by any names.

        A Gibbs predictor draws fresh weights for every row and call. A `key` repeats the draws.
        """
        if self.certificate.predictor == "deterministic":
            return self._network.predict(X)
        key = key_for("prediction", jax.random.key(secrets.randbits(31)) if key is None else key)
        return self._network.predict(X, self._posterior, key)

    @classmethod
    def load(cls, path: FilePath, apply_fn: Apply, params: Any) -> Self:  # type: ignore[override]
        """Load a certified network from a file that `save` wrote. Nothing is unpickled.

        Args:
            path: The file.
            apply_fn: The function that was certified. It is tried on a stored, made-up row.
            params: The model's structure, such as a fresh initialisation. Its arrays are replaced.
                After `save(path, frozen=params)`, it must hold the arrays that stayed frozen.
        """
        return super().load(path, apply_fn=apply_fn, params=params)

    def _detach(self, frozen: Any = None) -> Self:
        stored: Any = StoredWeights.of(self._network, frozen, self.kl_by_leaf)
        return dataclasses.replace(self, _network=stored)

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        random = {name: contents._network.params[name] for name in contents.kl_by_leaf}
        posterior, prior = by_name(contents._posterior, "posterior", random), contents._prior
        if isinstance(prior, GridPrior):
            prior = dataclasses.replace(prior, family=type(posterior))
        prior = named_prior(prior, posterior, {})
        return dataclasses.replace(contents, _posterior=posterior, _prior=prior)

    def _attach(self, *, apply_fn: Apply, params: Any) -> Self:
        stored: Any = self._network
        return dataclasses.replace(self, _network=stored.restore(apply_fn, params, self._columns))


def certified_network(
    network: Network, priors: Sequence[Any], found: Certified, rows: Rows
) -> CertifiedNetwork:
    """Build the `CertifiedNetwork` that holds the certified hypothesis, or the posterior's mean.

    Args:
        priors: Each stage's prior. These and the posterior are over named weights.
        rows: Those that the last prior never saw.
    """
    posterior = by_name(found.posterior, "posterior")  # a kept `GridPrior` has only one scale
    network = network.at(posterior.mean if found.hypothesis is None else found.hypothesis)
    if found.hypothesis is not None:
        network.require_separate_rows(rows.data[0])
    links = [kl_by_leaf(q, p) for p, q in itertools.pairwise([*priors, posterior])]
    return CertifiedNetwork(
        certificate=found.certificate,
        untrained_bound=found.untrained_bound,
        kl_by_leaf={name: sum(link[name] for link in links) for name in links[0]},
        seconds={},
        bound_rows=np.sort(rows.index),
        _network=network,
        _posterior=posterior,
        _prior=priors[-1],
        _columns=network.columns,
    )
