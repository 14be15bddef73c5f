"""A trained network with its certificate, and its file."""

import dataclasses
import itertools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics.arrays import is_key, key_for, on_host
from pbjax._numerics.trees import from_storable, to_storable
from pbjax._rows import Rows
from pbjax.certificates import Certificate
from pbjax.certificates._certificate import guarantees_in, to_entry
from pbjax.models._certified import Certified
from pbjax.models._model_file import COLUMNS, Reader, optional, sequence
from pbjax.models._sample import Sample
from pbjax.models.neural._naming import Distribution, by_name, leaves_by_path
from pbjax.models.neural._network import Apply, Network, is_close
from pbjax.models.neural._priors import GridPrior, kl_by_leaf, shaped_like_model
from pbjax.models.neural._rows import Arrays, Columns, with_columns
from pbjax.models.neural._scoring import drawn_classes, fixed_classes
from pbjax.posteriors import Gaussian, Laplace
from pbjax.storage._archive import ArrayReader, Format, Kind, register

FAMILIES: dict[str, type[Distribution]] = {"gaussian": Gaussian, "laplace": Laplace}
_FORMAT = Format("pbjax network", 1, "network")
TABLES = optional(sequence(COLUMNS))._replace(is_required=False)  # the codec of `Columns`


class Probe(NamedTuple):
    """A batch of one made-up row and its scores, by which to recognise a network's function."""

    x: np.ndarray
    scores: np.ndarray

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

    arrays: dict[str, np.ndarray]
    types: dict[str, str]
    probe: Probe | None

    @classmethod
    def of(cls, network: Network, probe: Probe | None) -> Self:
        arrays = _arrays(network)
        types = {name: "key" if is_key(x) else x.dtype.name for name, x in arrays.items()}
        return cls({name: to_storable(x) for name, x in arrays.items()}, types, probe)

    @classmethod
    def read(cls, document: dict[str, Any], array: ArrayReader) -> Self:
        arrays = {name: array(entry) for name, entry in document["params"].items()}
        types = {name: document["types"][name] for name in arrays}
        types = {name: x if x == "key" else jnp.dtype(x).name for name, x in types.items()}
        probe = document["probe"] and Probe(**{k: array(x) for k, x in document["probe"].items()})
        return cls(arrays, types, probe)

    def fields(self) -> dict[str, Any]:
        """What `read` reads."""
        probe = self.probe and self.probe._asdict()
        return {"params": self.arrays, "types": self.types, "probe": probe}

    def restore(self, apply_fn: Apply, params: Any, path: object) -> Network:
        """The network with this function, and the structure of `params`. `path` is for messages."""
        blank = Network.of(apply_fn, params)
        if self.arrays.keys() & blank.aliases.keys():  # they were certified as separate weights
            blank = Network.of(apply_fn, params, sharing="none")
        stored, blanks, leaves = self.arrays, _arrays(blank), dict(blank.leaves)
        # A file from pbjax 0.1 lacks NumPy's scalars, which stayed as they are in `params`.
        scalars = {k for k, x in leaves_by_path(params).items() if isinstance(x, np.floating)}
        for name in sorted({*blanks} - scalars | {*stored}):
            shapes = [on_host(x[name]).shape if name in x else "nothing" for x in (stored, blanks)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"at {name!r}, {path} has {shapes[0]} and params has {shapes[1]}")
            like = blanks[name] if self.types[name] == "key" else np.zeros((), self.types[name])
            if not is_key(like) and jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
                raise ValueError(
                    f"{path} holds {like.dtype}: work inside `with jax.enable_x64(True):`"
                )
            leaves[name] = from_storable(stored[name], like)
        network = dataclasses.replace(blank, leaves=leaves)
        mismatch = ValueError(
            f"apply_fn does not give the scores of the network in {path}: pass the same function, "
            "and call .eval() on a flax NNX model"
        )
        try:
            is_same = not self.probe or is_close(_scores(network, self.probe.x), self.probe.scores)
        except (IndexError, TypeError, ValueError) as error:
            raise mismatch from error
        if not is_same:
            raise mismatch
        return network


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CertifiedNetwork(Certified):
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
    _network: Network
    _posterior: Distribution
    _prior: Distribution | GridPrior
    _probe: Probe | None
    _columns: Columns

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every array and figure, atomically. `apply_fn` is code, and is not stored."""
        _write(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str], apply_fn: Apply, params: Any) -> Self:
        """Read what `save` wrote. Nothing is unpickled.

        Args:
            path: The file.
            apply_fn: The function that was certified. It is tried on a stored, made-up row.
            params: The model's structure, such as a fresh initialisation. Its arrays are replaced.
        """
        fields, weights = _FORMAT.read(path, _contents)
        return cls(**fields, _network=weights.restore(apply_fn, params, path))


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


def _write(path: str | os.PathLike[str], result: CertifiedNetwork) -> None:
    prior = result._prior
    is_grid = isinstance(prior, GridPrior)
    fields = {
        "certificate": to_entry(result.certificate),
        "holdout": to_entry(result.holdout),
        "untrained_bound": result.untrained_bound,
        "kl_by_leaf": dict(result.kl_by_leaf),
        "seconds": dict(result.seconds),
        "bound_rows": result.bound_rows,
        "columns": TABLES.encode(result._columns),
        "family": type(result._posterior).__name__.lower(),
        **StoredWeights.of(result._network, result._probe).fields(),
        "posterior": vars(result._posterior),
        "prior": {k: getattr(prior, k) for k in ("mean", "index" if is_grid else "log_scale")},
    }
    _FORMAT.write(path, fields, to_storable)


def _certificates_in(path: str | os.PathLike[str]) -> dict[str, Certificate]:
    """The certificate alone, which needs no `apply_fn`."""
    return {"certificate": _FORMAT.read(path, _contents)[0]["certificate"]}


def _arrays(network: Network) -> dict[str, Any]:
    """The leaves that are stored. The others are code or settings."""
    leaves = network.leaves.items()
    return {k: x for k, x in leaves if isinstance(x, jax.Array | np.ndarray)}


def _contents(document: dict[str, Any], array: ArrayReader) -> tuple[dict[str, Any], StoredWeights]:
    def arrays(entries: dict[str, Any]) -> dict[str, np.ndarray]:
        return {name: array(entry) for name, entry in entries.items()}

    def distribution(role: str, like: Any) -> Distribution | GridPrior:
        mean, index = arrays(document[role]["mean"]), document[role].get("index")
        log_scale = 0.0 if index else arrays(document[role]["log_scale"])
        checked = by_name(family(mean, log_scale), role, like)
        return GridPrior(checked.mean, index=index, family=family) if index else checked

    family, weights = FAMILIES[document["family"]], StoredWeights.read(document, array)
    random = {name: weights.arrays[name] for name in document["kl_by_leaf"]}
    certificate, untrained, holdout = guarantees_in(document)
    fields = {
        "certificate": certificate,
        "holdout": holdout,
        "untrained_bound": untrained,
        "bound_rows": array(document["bound_rows"]),
        "_posterior": distribution("posterior", random),
        "_prior": distribution("prior", random),
        "_probe": weights.probe,
        "_columns": TABLES.decode(document.get("columns"), Reader("columns", array, {}, None)),
    }
    for name in ("kl_by_leaf", "seconds"):
        fields[name] = {key: float(value) for key, value in document[name].items()}
    return fields, weights


register(
    Kind(
        _FORMAT,
        opener="CertifiedNetwork.load",
        load=CertifiedNetwork.load,
        certificates=_certificates_in,
    )
)
