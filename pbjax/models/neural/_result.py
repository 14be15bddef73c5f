"""A trained network with its certificate, and its file."""

import dataclasses
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics.arrays import is_key, key_for, on_host
from pbjax._numerics.trees import from_storable, to_storable
from pbjax._rows import Rows
from pbjax.certificates import Certificate
from pbjax.models._sample import Sample
from pbjax.models.neural._naming import Distribution, by_name, leaves_by_path
from pbjax.models.neural._network import Apply, Network, is_close
from pbjax.models.neural._priors import GridPrior, kl_by_leaf, shaped_like_model
from pbjax.models.neural._rows import Arrays, Columns, with_columns
from pbjax.models.neural._scoring import drawn_classes, fixed_classes
from pbjax.posteriors import Gaussian, Laplace
from pbjax.problems import WithCertificate
from pbjax.storage import (
    FilePath,
    RawArray,
    Stored,
    StoredAs,
    Variants,
)

FAMILIES: dict[str, type[Distribution]] = {"gaussian": Gaussian, "laplace": Laplace}


class Probe(NamedTuple):
    """A batch of one made-up row and its scores, by which to recognise a network's function."""

    x: np.ndarray
    scores: RawArray

    @classmethod
    def of(cls, network: Network, X: Any) -> Self | None:
        """For a row like those of X with entries from 0 to 1, if X is a single array."""
        if not isinstance(X, np.ndarray):
            return None
        x = np.random.default_rng(0).random(X[:1].shape)
        # On zeros and ones alone, the few and equal weights of a coded model can cancel.
        x = (x if X.dtype.kind == "f" else x.round()).astype(X.dtype)
        return cls(x, _scores(network, x))


def _scores(network: Network, x: np.ndarray) -> np.ndarray:
    with jax.default_matmul_precision("highest"):
        return np.asarray(compile_for(lambda x: network.logits({}, x), x)(x), np.float32)


class StoredWeights(NamedTuple):
    """All that a file holds of a network: its arrays by name, their own types, and its probe."""

    params: dict[str, RawArray]
    types: dict[str, str]
    probe: Probe | None

    @classmethod
    def of(cls, network: Network, probe: Probe | None) -> Self:
        arrays = _arrays(network)
        types = {name: "key" if is_key(x) else x.dtype.name for name, x in arrays.items()}
        return cls({name: to_storable(x) for name, x in arrays.items()}, types, probe)

    def restore(self, apply_fn: Apply, params: Any) -> Network:
        """The network with this function, and the structure of `params`."""
        blank = Network.of(apply_fn, params)
        if self.params.keys() & blank.aliases.keys():  # they were certified as separate weights
            blank = Network.of(apply_fn, params, sharing="none")
        stored, blanks, leaves = self.params, _arrays(blank), dict(blank.leaves)
        # A file from pbjax 0.1 lacks NumPy's scalars, which stayed as they are in `params`.
        scalars = {k for k, x in leaves_by_path(params).items() if isinstance(x, np.floating)}
        for name in sorted({*blanks} - scalars | {*stored}):
            shapes = [on_host(x[name]).shape if name in x else "nothing" for x in (stored, blanks)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"at {name!r}, it has {shapes[0]} and params has {shapes[1]}")
            like = blanks[name] if self.types[name] == "key" else np.zeros((), self.types[name])
            if not is_key(like) and jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
                raise ValueError(f"it holds {like.dtype}: work inside `with jax.enable_x64(True):`")
            leaves[name] = from_storable(stored[name], like)
        network = dataclasses.replace(blank, leaves=leaves)
        mismatch = ValueError(
            "apply_fn does not give the scores of the saved network: pass the same function, "
            "and call .eval() on a flax NNX model"
        )
        try:
            is_same = not self.probe or is_close(_scores(network, self.probe.x), self.probe.scores)
        except (IndexError, TypeError, ValueError) as error:
            raise mismatch from error
        if not is_same:
            raise mismatch
        return network

    def _check_loaded(self) -> None:
        for name in self.params:
            if self.types[name] != "key":
                jnp.dtype(self.types[name])  # which raises for an unknown type


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CertifiedNetwork(WithCertificate, Stored, format="pbjax network", version=2, noun="network"):
    """A network with its guarantee. The certificate is about `predict`.

    Attributes:
        certificate: The guarantee.
        holdout: For comparison, the test-set bound of a learned prior's mean with all of δ, or
            None. To rely on both costs both δ.
        untrained_bound: The bound that a learned prior has if it is kept, or None.
        kl_by_leaf: The certificate's KL, by the path of each random leaf.
        seconds: How long `train_and_certify` took for the prior, the posterior and the certificate.
        bound_rows: The numbers of the rows that `prior` never saw. Only these can certify with it.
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
        Distribution | GridPrior, Variants(gaussian=Gaussian, laplace=Laplace, grid=GridPrior)
    ]
    _probe: Probe | None = dataclasses.field(metadata={"stored": False})  # `StoredWeights` has it
    _columns: Columns = None

    @property
    def params(self) -> Any:
        """A copy of the certified deterministic network, or else of the posterior's mean."""
        return self._network.params

    @property
    def posterior(self) -> Distribution:
        """Shaped like `params`, with None for every leaf that is not random."""
        return shaped_like_model(self._network, self._posterior)

    @property
    def prior(self) -> Distribution | GridPrior:
        """Likewise, and a `GridPrior` if its scale was learned. In a recursion, the last one."""
        return shaped_like_model(self._network, self._prior)

    def predict(self, X: Any, *, key: Array | None = None) -> np.ndarray:
        """Each row's class, or −1 where a score is NaN. Named columns are matched by name.

        A Gibbs predictor draws fresh weights for every row and call. A `key` repeats the draws.
        """
        inputs = Arrays.of(with_columns(X, self._columns))
        if self.certificate.predictor == "deterministic":
            return fixed_classes(self._network, {}, inputs)
        key = key_for("prediction", jax.random.key(secrets.randbits(31)) if key is None else key)
        rows = Rows(inputs.tree)
        return drawn_classes(self._network, self._posterior, rows, key, total=len(rows))[1]

    @classmethod
    def load(cls, path: FilePath, apply_fn: Apply, params: Any) -> Self:  # type: ignore[override]
        """Read what `save` wrote. Nothing is unpickled.

        Args:
            path: The file.
            apply_fn: The function that was certified. It is tried on a stored, made-up row.
            params: The model's structure, such as a fresh initialisation. Its arrays are replaced.
        """
        return super().load(path, apply_fn=apply_fn, params=params)

    def _detach(self) -> Self:
        stored: Any = StoredWeights.of(self._network, self._probe)
        return dataclasses.replace(self, _network=stored)

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        random = {name: contents._network.params[name] for name in contents.kl_by_leaf}
        posterior, prior = by_name(contents._posterior, "posterior", random), contents._prior
        if isinstance(prior, GridPrior):
            mean = by_name((family := type(posterior))(prior.mean), "prior", random).mean
            prior = GridPrior(mean, index=prior.index, family=family)
        else:
            prior = by_name(prior, "prior", random)
        return dataclasses.replace(contents, _posterior=posterior, _prior=prior)

    def _attach(self, *, apply_fn: Apply, params: Any) -> Self:
        stored: Any = self._network
        network = stored.restore(apply_fn, params)
        return dataclasses.replace(self, _network=network, _probe=stored.probe)


def certified_network(
    network: Network, chain: Sequence[Any], certificate: Certificate, sample: Sample
) -> CertifiedNetwork:
    """The result for a network that holds its final weights.

    Args:
        chain: Over named weights, the first prior and then each stage's posterior.
        sample: The rows that the last stage's prior never saw.
    """
    links = [kl_by_leaf(later, earlier) for earlier, later in itertools.pairwise(chain)]
    return CertifiedNetwork(
        certificate=certificate,
        kl_by_leaf={name: sum(link[name] for link in links) for name in links[0]},
        seconds={},
        bound_rows=np.sort(sample.inputs.numbers),
        _network=network,
        _posterior=chain[-1],
        _prior=chain[-2],
        _probe=Probe.of(network, sample.inputs.tree),
        _columns=sample.inputs.columns,
    )


def _arrays(network: Network) -> dict[str, Any]:
    """The leaves that are stored. The others are code or settings."""
    leaves = network.leaves.items()
    return {k: x for k, x in leaves if isinstance(x, jax.Array | np.ndarray)}
