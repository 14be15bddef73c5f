"""A trained network with its certificate, and its file."""

import dataclasses
import json
import os
import secrets
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from pbjax._archive import ArrayReader, Format
from pbjax._numerics.checks import on_host
from pbjax._numerics.leaves import restored, storable
from pbjax.certificates import Certificate
from pbjax.models.neural._network import Apply, Distribution, Network, by_name, named
from pbjax.models.neural._rows import Arrays, key_for
from pbjax.models.neural._scoring import drawn_classes, fixed_classes
from pbjax.posteriors import Gaussian, Laplace

_FORMAT = Format("pbjax network", 1, "network")
FAMILIES: dict[str, type[Distribution]] = {"gaussian": Gaussian, "laplace": Laplace}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CertifiedNetwork:
    """What `train_and_certify` returns. The certificate is about `predict`.

    Attributes:
        certificate: The guarantee.
        holdout: For comparison, the test-set bound of a learned prior's mean, or None. It is about
            another network, and to rely on both costs both δ.
        untrained_bound: The Gibbs bound with the posterior left at a learned prior, or None.
        kl_by_leaf: The certificate's KL, by the path of each random leaf.
        seconds: How long the prior, the posterior and the certificate took.
        apply_fn: The model's function.
        params: The deterministic network that is certified. For a Gibbs predictor it is the
            posterior's mean, which is not.
        posterior: Shaped like `params`, with None for every leaf that is not random.
        prior: Likewise. In a recursion it is the last stage's.
    """

    certificate: Certificate
    holdout: Certificate | None = None
    untrained_bound: float | None = None
    kl_by_leaf: Mapping[str, float]
    seconds: Mapping[str, float]
    apply_fn: Apply = dataclasses.field(repr=False)
    params: Any = dataclasses.field(repr=False)
    posterior: Distribution = dataclasses.field(repr=False)
    prior: Distribution = dataclasses.field(repr=False)
    _probe: np.ndarray | None = dataclasses.field(repr=False)

    def predict(self, X: Any, *, key: Array | None = None) -> np.ndarray:
        """Each row's class, or −1 where a score is NaN.

        A Gibbs predictor draws fresh weights for every row and call. A `key` repeats the draws.
        """
        network, inputs = Network(self.apply_fn, self.params), Arrays.of(X)
        if self.certificate.predictor == "deterministic":
            return fixed_classes(network, {}, inputs)
        key = key_for("prediction", jax.random.key(secrets.randbits(31)) if key is None else key)
        posterior = by_name(self.posterior, "posterior")
        return drawn_classes(network, posterior, inputs, np.arange(len(inputs)), key, False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every array and figure, atomically. `apply_fn` is code, and is not stored."""
        posterior, prior = by_name(self.posterior, "posterior"), by_name(self.prior, "prior")
        fields = {
            "certificate": json.loads(self.certificate.to_json()),
            "holdout": self.holdout and json.loads(self.holdout.to_json()),
            "untrained_bound": self.untrained_bound,
            "kl_by_leaf": dict(self.kl_by_leaf),
            "seconds": dict(self.seconds),
            "family": type(posterior).__name__.lower(),
            "params": _arrays(self.params),
            "posterior": vars(posterior),
            "prior": vars(prior),
            "probe": self._probe,
            "probe_scores": self._probe_scores(),
        }
        _FORMAT.write(path, fields, storable)

    @classmethod
    def load(cls, path: str | os.PathLike[str], apply_fn: Apply, params: Any) -> Self:
        """Read what `save` wrote. Nothing is unpickled.

        Args:
            path: The file.
            apply_fn: The function that was certified. It is tried on a stored, made-up row.
            params: The model's structure, such as a fresh initialisation. Its arrays are replaced.
        """
        fields, stored, scores = _FORMAT.read(path, _contents)
        blanks = _arrays(params)
        for name in sorted({*blanks, *stored}):
            shapes = [on_host(x[name]).shape if name in x else "nothing" for x in (stored, blanks)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"at {name!r}, {path} has {shapes[0]} and params has {shapes[1]}")
        leaves = named(params) | {name: restored(stored[name], blanks[name]) for name in stored}
        params = jax.tree.unflatten(jax.tree.structure(params), leaves.values())
        network = Network.of(apply_fn, params, fields["posterior"].mean)
        fields |= {name: network.shaped(fields[name]) for name in ("posterior", "prior")}
        loaded = cls(apply_fn=apply_fn, params=params, **fields)
        if scores is not None and not _is_close(loaded._probe_scores(), scores):
            raise ValueError(f"apply_fn does not give the scores of the network in {path}")
        return loaded

    def _probe_scores(self) -> np.ndarray | None:
        if self._probe is None:
            return None
        with jax.default_matmul_precision("highest"):
            scores = Network(self.apply_fn, self.params).logits({}, jax.numpy.asarray(self._probe))
        return np.asarray(scores, np.float32)


def probe_of(X: Any) -> np.ndarray | None:
    """A batch of one made-up row of zeros and ones, if a row is a single array."""
    if not isinstance(X, np.ndarray):
        return None
    return np.random.default_rng(0).integers(2, size=X[:1].shape).astype(X.dtype)


def _arrays(params: Any) -> dict[str, Any]:
    return {k: x for k, x in named(params).items() if isinstance(x, jax.Array | np.ndarray)}


def _is_close(scores: Any, stored: np.ndarray) -> bool:
    slack = 0.02 * np.abs(stored[np.isfinite(stored)]).max(initial=0)  # for other hardware
    return scores.shape == stored.shape and np.allclose(scores, stored, 0, slack, equal_nan=True)


def _contents(document: dict[str, Any], array: ArrayReader) -> tuple[dict[str, Any], Any, Any]:
    def arrays(entries: dict[str, Any]) -> dict[str, np.ndarray]:
        return {name: array(entry) for name, entry in entries.items()}

    def distribution(role: str, like: Any = None) -> Distribution:
        fields = {field: arrays(entries) for field, entries in document[role].items()}
        return by_name(FAMILIES[document["family"]](**fields), role, like)

    def certificate(name: str) -> Certificate:
        return Certificate.from_json(json.dumps(document[name]))

    untrained, posterior = document["untrained_bound"], distribution("posterior")
    fields = {
        "certificate": certificate("certificate"),
        "holdout": document["holdout"] and certificate("holdout"),
        "untrained_bound": None if untrained is None else float(untrained),
        "posterior": posterior,
        "prior": distribution("prior", posterior.mean),
        "_probe": document["probe"] and array(document["probe"]),
    }
    for name in ("kl_by_leaf", "seconds"):
        fields[name] = {key: float(value) for key, value in document[name].items()}
    scores = document["probe"] and array(document["probe_scores"])
    return fields, arrays(document["params"]), scores
